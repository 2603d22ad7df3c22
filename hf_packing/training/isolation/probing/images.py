"""A trial of packs with images, for a type of model that the tests do not cover."""

import io
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.image_files import ImageFile, decoded
from hf_packing.core.types import Processor
from hf_packing.training.batches.layout import Batch, Row
from hf_packing.training.isolation.model_parts import is_whole
from hf_packing.training.isolation.probing.running import cache_off, error_of, evaluating, outputs_of, tolerance_of
from hf_packing.training.isolation.probing.table import is_listed

#: ``tests/training/test_image_models.py`` compares the loss and the gradients of each.
TESTED = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "llava")
_SIZES = ((96, 64), (64, 128))


def check_with_images(model: PreTrainedModel, processor: Processor, collate: Callable[[Sequence[Row]], Batch]) -> None:
    """Raises ``IsolationError`` unless two examples with an image each come out of a pack as they do alone."""
    kind = model.config.model_type
    if kind in TESTED and is_listed(model):
        return
    if not all(map(is_whole, model.parameters())):
        message = f"this {kind} model cannot be tried with images while it is sharded: run hp.verify on it before that"
        warnings.warn(message, stacklevel=2)
        return
    try:
        error = _error_in_a_pack(model, processor, collate)
    except (RuntimeError, ValueError, TypeError, KeyError, IndexError, AttributeError) as cause:
        raise IsolationError(_refusal(kind, f"a trial failed with {cause!r}")) from cause
    if not error <= tolerance_of(model):
        raise IsolationError(_refusal(kind, f"in a trial its outputs differed by {error:.2g}"))


def _error_in_a_pack(model: PreTrainedModel, processor: Processor, collate: Callable[[Sequence[Row]], Batch]) -> float:
    files, text = [_noise(size) for size in _SIZES], f"a {processor.image_token} b a"
    alone = [dict(processor(text=[text], images=[[decoded(file)]], return_tensors="pt")) for file in files]
    rows = [{c.INPUT_IDS: inputs[c.INPUT_IDS][0], c.IMAGES: [file]} for inputs, file in zip(alone, files, strict=True)]
    batch = {name: value for name, value in collate(rows).items() if name != c.LABELS}
    with evaluating(model), cache_off(model), torch.no_grad():
        expected = torch.cat([outputs_of(model, inputs)[0] for inputs in alone])
        return error_of(outputs_of(model, batch)[0, : len(expected)], expected)


def _noise(size: tuple[int, int]) -> ImageFile:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)).save(file, "PNG")
    return ImageFile(bytes=file.getvalue(), path=None)


def _refusal(kind: str, why: str) -> str:
    return f"examples with images cannot be packed for this {kind} model: {why}. Use bucket with PaddingCollator"
