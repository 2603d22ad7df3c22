"""Every change that this library makes to another one for the whole process. ``undo`` takes them all back."""

import sys
import warnings
from collections.abc import Callable
from enum import Enum, auto
from functools import partial, wraps
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from wrapt import register_post_import_hook


class When(Enum):
    #: With ``import hf_packing``.
    IMPORT = auto()
    #: Once both libraries are imported, in either order. Our side loads at the first call, since it needs torch.
    THEIR_IMPORT = auto()
    #: When the first model is prepared.
    PREPARE = auto()
    #: When a ``StepLoader`` is first iterated.
    STEP_LOADER = auto()


class Patch(NamedTuple):
    when: When
    #: As ``module:Class.method``.
    theirs: str
    #: As ``module:function``. It is given their method, and then that method's arguments.
    ours: str


_CALL_MODEL, _LOADERS = "hf_packing.training.loops.loss_scale:call_model", "hf_packing.samplers.in_loaders"
_CONNECTOR = "trainer.connectors.data_connector:_DataConnector._prepare_dataloader"
_FIT_LOOP = "loops.fit_loop:_FitLoop.on_load_checkpoint"
_STREAM, _STREAMS = "datasets:IterableDataset", "hf_packing.compat.stream_methods"
_TRAINERS, _ATTENTION = "hf_packing.training.trainers.automatic", "hf_packing.training.isolation.attention.dispatch"
_PRECOMPUTE = f"{_TRAINERS}:precompute_reference"
PATCHES = (
    # A template's cache knows the files that it read, and it starts again if a late row needs another option.
    Patch(When.IMPORT, "datasets:Dataset.map", "hf_packing.transforms.map:map_dataset"),
    # A stream gives a template plain dicts, which show neither their types nor whether they are a batch.
    Patch(When.IMPORT, f"{_STREAM}.map", "hf_packing.transforms.map:map_stream"),
    # For a stream with a step of ours: check a resume, hand out tensors, and pack each pass afresh.
    Patch(When.IMPORT, f"{_STREAM}.state_dict", f"{_STREAMS}:state_dict"),
    Patch(When.IMPORT, f"{_STREAM}.load_state_dict", f"{_STREAMS}:load_state_dict"),
    Patch(When.IMPORT, f"{_STREAM}._prepare_ex_iterable_for_iteration", f"{_STREAMS}:start_iteration"),
    Patch(When.IMPORT, f"{_STREAM}.__iter__", f"{_STREAMS}:iterate"),
    Patch(When.IMPORT, f"{_STREAM}.iter", f"{_STREAMS}:iterate"),
    Patch(When.IMPORT, f"{_STREAM}.repeat", f"{_STREAMS}:repeat_afresh"),
    # Our data prepares its trainer, whether it comes at the start or later. SFTTrainer would cut it before that.
    Patch(When.THEIR_IMPORT, "transformers.trainer:Trainer.__init__", f"{_TRAINERS}:init_trainer"),
    Patch(When.THEIR_IMPORT, "transformers.trainer:Trainer._get_dataloader", f"{_TRAINERS}:make_loader"),
    Patch(When.THEIR_IMPORT, "trl.trainer.sft_trainer:SFTTrainer._prepare_dataset", f"{_TRAINERS}:prepare_for_sft"),
    # A reference model that is precomputed runs before there is a trainer to prepare. If it is prepared, it gains.
    Patch(When.THEIR_IMPORT, "trl.trainer.dpo_trainer:DPOTrainer.compute_ref_log_probs", _PRECOMPUTE),
    Patch(When.THEIR_IMPORT, "trl.trainer.kto_trainer:KTOTrainer.compute_ref_log_probs", _PRECOMPUTE),
    # Attention for each example. A new attention implementation would not do: its name would change what models
    # and trainers do on every batch, and eager attention, which is each model's own, has no entry to wrap.
    Patch(When.PREPARE, "transformers:AttentionInterface.get_interface", f"{_ATTENTION}:attention_function"),
    Patch(When.PREPARE, "transformers:AttentionMaskInterface.__getitem__", f"{_ATTENTION}:mask_builder"),
    # A sampler of ours deals to the ranks itself, and its state counts only the batches that the loop has taken.
    Patch(When.THEIR_IMPORT, "accelerate.data_loader:BatchSamplerShard.__init__", f"{_LOADERS}:init_shard"),
    Patch(When.THEIR_IMPORT, "accelerate.data_loader:DataLoaderDispatcher.__init__", f"{_LOADERS}:init_dispatcher"),
    Patch(When.THEIR_IMPORT, "accelerate.data_loader:DataLoaderShard.__iter__", f"{_LOADERS}:iterate_shard"),
    Patch(When.THEIR_IMPORT, f"lightning.pytorch.{_CONNECTOR}", f"{_LOADERS}:prepare_for_lightning"),
    Patch(When.THEIR_IMPORT, f"pytorch_lightning.{_CONNECTOR}", f"{_LOADERS}:prepare_for_lightning"),
    # Lightning gives a loader of ours its state, even if it has started that loader already.
    Patch(When.THEIR_IMPORT, f"lightning.pytorch.{_FIT_LOOP}", "hf_packing.compat.lightning:load_fit_loop"),
    Patch(When.THEIR_IMPORT, f"pytorch_lightning.{_FIT_LOOP}", "hf_packing.compat.lightning:load_fit_loop"),
    # A StepLoader's batch scales its loss, in a model that we may never have seen. PEFT and a compiled model go past
    # the ``__call__`` of the model inside.
    Patch(When.STEP_LOADER, "transformers.modeling_utils:PreTrainedModel.__call__", _CALL_MODEL),
    Patch(When.STEP_LOADER, "peft.peft_model:PeftModel.__call__", _CALL_MODEL),
    Patch(When.STEP_LOADER, "peft.mixed_model:PeftMixedModel.__call__", _CALL_MODEL),
    Patch(When.STEP_LOADER, "torch._dynamo.eval_frame:OptimizedModule.__call__", _CALL_MODEL),
)
#: At import, each of these classes gets each of these methods. A subclass would not do: ``map`` returns the base class.
DATASET_CLASSES = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
DATASET_METHODS = ("encode", "pack", "bucket")

_applied: set[When] = set()
#: Each class, the name that was set on it, and what it had under that name itself.
_replaced: list[tuple[type, str, object]] = []


def apply(when: When) -> None:
    """It is safe to repeat."""
    if when in _applied:
        return
    _applied.add(when)
    for patch in (patch for patch in PATCHES if patch.when == when):
        register_post_import_hook(partial(_wrap, patch), patch.theirs.partition(":")[0])
    if when == When.IMPORT:
        _add_dataset_methods()


def undo() -> None:
    _applied.clear()
    while _replaced:
        owner, name, before = _replaced.pop()
        delattr(owner, name) if before is None else setattr(owner, name, before)


def _wrap(patch: Patch, module: ModuleType) -> None:
    class_name, name = patch.theirs.partition(":")[2].split(".")
    owner = getattr(sys.modules.get(module.__name__, module), class_name)
    theirs = getattr(owner, name, None)
    # A release without that method must still import. `tests/compat` pins them all.
    if theirs is None or patch.when not in _applied or any(each[:2] == (owner, name) for each in _replaced):
        return
    ours: Callable[..., Any] | None = None if patch.when == When.THEIR_IMPORT else resolve_name(patch.ours)

    @wraps(theirs)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return (ours or resolve_name(patch.ours))(theirs, *arguments, **keywords)

    _set(owner, name, patched)


def _add_dataset_methods() -> None:
    for owner in (resolve_name(f"datasets:{name}") for name in DATASET_CLASSES):
        for name in DATASET_METHODS:
            function, present = resolve_name(f"hf_packing.transforms.{name}:{name}"), getattr(owner, name, None)
            if present is None or getattr(present, "__module__", None) == function.__module__:
                _set(owner, name, function)
            else:
                warnings.warn(f"{owner.__name__}.{name} exists already and is left alone; use hp.{name}", stacklevel=2)


def _set(owner: type, name: str, value: object) -> None:
    _replaced.append((owner, name, vars(owner).get(name)))
    setattr(owner, name, value)
