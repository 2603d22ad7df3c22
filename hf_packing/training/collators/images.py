"""The images of a batch: their pixels, what the model must know about their tokens, and a trial of both."""

import copy
import inspect
import io
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError, IsolationError, SetupError, printable
from hf_packing.core.image_files import ImageFile, decoded
from hf_packing.core.ragged import Ints
from hf_packing.core.types import Processor
from hf_packing.training.batches.layout import Batch, Row
from hf_packing.training.batches.loss import Arrays
from hf_packing.training.isolation.model_parts import has_peers, is_whole, own_class, path_to_backbone
from hf_packing.training.isolation.probing import running
from hf_packing.training.isolation.probing.miniature import skeleton
from hf_packing.training.isolation.probing.table import is_listed

#: ``tests/training/test_image_models.py`` compares the loss and the gradients of each.
TESTED = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "llava")
_BLANK_SIZE, _TRIAL_SIZES = (64, 64), ((96, 64), (64, 128))


def images_in(row: Row, examples: int) -> list[list[ImageFile]]:
    """The files of each of the row's examples. An unpacked row has its files in one flat list."""
    given = list(row[c.IMAGES]) if row.get(c.IMAGES) is not None else []
    if not given:
        return [[] for _ in range(examples)]
    listed = [given] if isinstance(given[0], dict) else [[] if own is None else list(own) for own in given]
    if len(listed) != examples:
        raise DataError(f"a row has {examples} examples, but {c.IMAGES} lists images for {len(listed)}")
    return listed


def take_images(examples: Sequence[dict[str, Any]], images: "ImageInputs | None") -> list[list[ImageFile]]:
    """Takes each example's files out of it. Raises ``SetupError`` if there are any, and no processor for them."""
    files = [list(example.pop(c.IMAGES, ())) for example in examples]
    if images is None and any(files):
        raise SetupError("these rows have images: give the collator the model's processor")
    return files


class ImageInputs:
    """Runs a processor on the images of whole batches."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        # A spawned worker has no process group to ask.
        self._has_peers = int(os.environ.get("WORLD_SIZE", "1")) > 1 or has_peers()

    def inputs(self, examples: Sequence[Arrays], files: Sequence[Sequence[ImageFile]]) -> Batch:
        """The pixels, and whatever goes with them. It adds columns for the types of the tokens to the examples.

        On several ranks, a batch without images gets a blank one at the end of its last example, where no trained
        token sees it. Otherwise this rank would skip the vision tower, and the others would wait for it.
        """
        for example, own in zip(examples, files, strict=True):
            if not own and np.isin(example[c.INPUT_IDS], self.pixel_ids).any():
                raise DataError(f"an example has the tokens of an image, but no image: keep the column {c.IMAGES}")
        if any(files):
            outputs = self._run([_pixels(file, self.processor) for own in files for file in own])
            self._check_tokens(examples, outputs[c.INPUT_IDS][0].numpy())
        elif self._has_peers or has_peers():
            outputs = self._blank
            _append(examples[-1], outputs[c.INPUT_IDS][0].numpy())
        else:
            return {}
        types = [name for name in outputs if name.endswith(c.TOKEN_TYPE_IDS)]
        for name in types:
            marked = outputs[c.INPUT_IDS][outputs[name] == 1].unique().numpy()
            for example in examples:
                example[name] = np.isin(example[c.INPUT_IDS], marked).astype(np.int64)
        return {name: value for name, value in outputs.items() if name not in (c.INPUT_IDS, c.ATTENTION_MASK, *types)}

    @cached_property
    def pixel_ids(self) -> Ints:
        """Those of the tokens whose embeddings the model replaces."""
        ids = getattr(self.processor, "image_token_ids", None) or [self.processor.image_token_id]
        return np.array([each for each in ids if each is not None], np.int64)

    @property
    def blank_tokens(self) -> int:
        """Those that a batch without images gains on several ranks."""
        return len(self._blank[c.INPUT_IDS][0])

    def _run(self, images: Sequence[Any], **options: Any) -> Batch:
        """As one text, since a processor pads the tiles of several texts to one number."""
        text = " ".join([self.processor.image_token] * len(images))
        return dict(
            self.processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt", **options)
        )

    @cached_property
    def _blank(self) -> Batch:
        from PIL import Image

        splits = getattr(self.processor.image_processor, "do_image_splitting", False)
        return self._run([Image.new("RGB", _BLANK_SIZE)], **{"do_image_splitting": False} if splits else {})

    def _check_tokens(self, examples: Sequence[Arrays], expected: Ints) -> None:
        found = sum(int(np.isin(example[c.INPUT_IDS], self.pixel_ids).sum()) for example in examples)
        needed = int(np.isin(expected, self.pixel_ids).sum())
        if found != needed:
            raise DataError(
                f"the rows have {found} tokens for their images, but the processor makes {needed}: its settings, "
                "or an image's file, have changed since the rows were encoded"
            )


class RotaryPositions:
    """Asks the model's own method, on a copy without weights, for the three positions of each token of an example."""

    def __init__(self, owner: PreTrainedModel) -> None:
        self._class, self._config = own_class(type(owner)), owner.config

    @classmethod
    def of(cls, model: PreTrainedModel) -> "RotaryPositions | None":
        """None for a model with one position for each token."""
        owners = [module for module in path_to_backbone(model) if hasattr(module, "get_rope_index")]
        return cls(owners[-1]) if owners else None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_method"}

    @cached_property
    def _method(self) -> Any:
        return skeleton(copy.deepcopy(self._config), self._class).get_rope_index

    def __call__(self, examples: Sequence[Arrays], counts: Sequence[int], inputs: Batch) -> list[Ints]:
        """``counts`` are the examples' images, and ``inputs`` have a row for each image. A result is (3, tokens)."""
        names, first, positions = inspect.signature(self._method).parameters, 0, []
        for example, count in zip(examples, counts, strict=True):
            given = {name: torch.from_numpy(example[name].astype(np.int64))[None] for name in names if name in example}
            given |= {name: inputs[name][first : first + count] for name in names if name in inputs}
            counting = np.tile(np.arange(len(example[c.INPUT_IDS])), (3, 1))
            positions.append(self._method(**given)[0][:, 0].numpy() if count else counting)
            first += count
        return positions


def _pixels(file: ImageFile, processor: Processor) -> Any:
    try:
        return decoded(file, processor)
    except (OSError, SyntaxError) as error:
        raise DataError(printable(f"an image that was encoded cannot be read now: {error}")) from error


def _append(example: Arrays, ids: Ints) -> None:
    for name, values in example.items():
        added = ids if name == c.INPUT_IDS else np.full(len(ids), c.IGNORE if name == c.LABELS else 0)
        example[name] = np.concatenate([values, added.astype(values.dtype)])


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
    if not error <= running.tolerance_of(model):
        raise IsolationError(_refusal(kind, f"in a trial its outputs differed by {error:.2g}"))


def _error_in_a_pack(model: PreTrainedModel, processor: Processor, collate: Callable[[Sequence[Row]], Batch]) -> float:
    files, text = [_noise(size) for size in _TRIAL_SIZES], f"a {processor.image_token} b a"
    alone = [dict(processor(text=[text], images=[[decoded(file)]], return_tensors="pt")) for file in files]
    rows = [{c.INPUT_IDS: inputs[c.INPUT_IDS][0], c.IMAGES: [file]} for inputs, file in zip(alone, files, strict=True)]
    batch = {name: value for name, value in collate(rows).items() if name != c.LABELS}
    with running.evaluating(model), running.cache_off(model), torch.no_grad():
        expected = torch.cat([running.outputs_of(model, inputs)[0] for inputs in alone])
        return running.error_of(running.outputs_of(model, batch)[0, : len(expected)], expected)


def _noise(size: tuple[int, int]) -> ImageFile:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)).save(file, "PNG")
    return ImageFile(bytes=file.getvalue(), path=None)


def _refusal(kind: str, why: str) -> str:
    return f"examples with images cannot be packed for this {kind} model: {why}. Use bucket with PaddingCollator"
