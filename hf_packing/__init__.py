"""Encode, pack and bucket Hugging Face datasets. Importing this gives them ``.encode``, ``.pack`` and ``.bucket``."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from hf_packing.compat import patches as _patches
from hf_packing.core.errors import DataError, DataLossWarning, IsolationError, PackingError, RowError, SetupError
from hf_packing.core.errors import missing_extra as _missing_extra
from hf_packing.core.version import __version__
from hf_packing.io.hub.check import check_tokenizer
from hf_packing.io.hub.load import load_packed
from hf_packing.io.hub.push import push_to_hub
from hf_packing.io.on_ray.job import pack_on_ray
from hf_packing.io.parallel import load_parallel
from hf_packing.io.rows.load import load_rows
from hf_packing.planning.aspect import AspectRatio
from hf_packing.planning.plan import Plan, plan_packs
from hf_packing.reporting.collect import report
from hf_packing.reporting.report import Report
from hf_packing.samplers.batches import BucketSampler, PackSampler
from hf_packing.templates.base import Template
from hf_packing.templates.chat.template import ChatTemplate
from hf_packing.templates.documents import CompletionTemplate, TextTemplate
from hf_packing.templates.preference import PreferenceTemplate
from hf_packing.templates.seq2seq import Seq2SeqTemplate
from hf_packing.transforms.bucket import bucket
from hf_packing.transforms.encode import encode
from hf_packing.transforms.mix import mix
from hf_packing.transforms.pack import pack
from hf_packing.transforms.resize import resize_batch
from hf_packing.transforms.shuffle import shuffle
from hf_packing.transforms.unpack import unpack

if TYPE_CHECKING:
    from hf_packing.training.batches.loss import example_logprobs as example_logprobs
    from hf_packing.training.collators.packed import PackedCollator as PackedCollator
    from hf_packing.training.collators.padding import PaddingCollator as PaddingCollator
    from hf_packing.training.loops.even_steps import even_steps as even_steps
    from hf_packing.training.loops.step_loader import StepLoader as StepLoader
    from hf_packing.training.prepare import prepare as prepare
    from hf_packing.training.prepare import unprepare as unprepare
    from hf_packing.training.verify import verify as verify

# These need torch. They load on first use, and stay out of `__all__` so that `import *` works without it.
_NEED_TORCH = {
    "PackedCollator": "collators.packed",
    "PaddingCollator": "collators.padding",
    "StepLoader": "loops.step_loader",
    "example_logprobs": "batches.loss",
    "prepare": "prepare",
    "unprepare": "prepare",
    "even_steps": "loops.even_steps",
    "verify": "verify",
}

__all__ = [
    "AspectRatio",
    "BucketSampler",
    "ChatTemplate",
    "CompletionTemplate",
    "DataError",
    "DataLossWarning",
    "IsolationError",
    "PackSampler",
    "PackingError",
    "Plan",
    "PreferenceTemplate",
    "Report",
    "RowError",
    "Seq2SeqTemplate",
    "SetupError",
    "Template",
    "TextTemplate",
    "__version__",
    "bucket",
    "check_tokenizer",
    "encode",
    "load_packed",
    "load_parallel",
    "load_rows",
    "mix",
    "pack",
    "pack_on_ray",
    "plan_packs",
    "push_to_hub",
    "report",
    "resize_batch",
    "shuffle",
    "unpack",
]


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(_import_module(f"{__name__}.training.{_NEED_TORCH[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise _missing_extra(name, "torch") from error


_patches.apply(_patches.When.IMPORT)
_patches.apply(_patches.When.THEIR_IMPORT)
