"""``verify``: run a few packs both ways on the user's own model and collator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError, IsolationError, SetupError, check_int
from hf_packing.core.schema import INPUT, TARGET, TokenSequence
from hf_packing.core.types import Processor
from hf_packing.templates.tokenizing.tokenizer import takes_images
from hf_packing.training.collators.images import ImageInputs, take_images
from hf_packing.training.collators.packed import PackedCollator
from hf_packing.training.collators.packs import Pack, packs_in
from hf_packing.training.collators.rows import Arrays, Batch, Row
from hf_packing.training.isolation.architecture import architecture_of
from hf_packing.training.isolation.gradients import GradientSample, as_in_training
from hf_packing.training.isolation.heads import is_classifier, is_masked_lm
from hf_packing.training.isolation.install import installation_of
from hf_packing.training.isolation.parts import config_of, text_config_of, unwrap
from hf_packing.training.isolation.running import (
    FLOAT32_TOLERANCE,
    cache_off,
    error_of,
    evaluating,
    influence_tolerance,
    outputs_of,
    tolerance_of,
)

_T = TypeVar("_T")
_ROWS_SEARCHED = 1000
#: Gradients have been through the model twice, and so has their rounding.
_GRADIENT_ALLOWANCE = 2


@dataclass(frozen=True)
class Verification:
    """What ``verify`` ran, and found."""

    packs: int
    examples: int
    #: The largest error of an example's outputs, relative to their spread.
    difference: float
    tolerance: float
    #: The same for the gradients of all examples together. None if they were not compared.
    gradient_difference: float | None = None


def verify(
    model: torch.nn.Module,
    packed: Iterable[Row],
    *,
    collator: Callable[[list[Batch]], Row] | None = None,
    processor: Processor = None,
    num_packs: int = 2,
    tolerance: float | None = None,
    gradients: bool = True,
) -> Verification:
    """Check that each example gives the same outputs and gradients in its pack as alone, or raise ``IsolationError``.

    It also changes each pack's first example and checks that the others do not notice, which shows
    leaks that the rounding of half precision would hide. ``collator`` is ``PackedCollator(model)`` by default.
    Packs with images need the ``processor``, here or in the collator.
    ``gradients=False`` saves the memory of a backward pass. The model's own ``.grad`` is left as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise SetupError(f"verify runs the model, so it needs the model itself, got {type(model).__name__}")
    if isinstance(packed, Mapping):
        raise SetupError("verify takes one split, such as packed['train']")
    collate = collator or PackedCollator(model, processor)
    images = ImageInputs(processor) if takes_images(processor) else getattr(collate, "_images", None)
    predicted = TARGET if config_of(model).is_encoder_decoder and not is_classifier(model) else INPUT
    shared = (row for row in islice(packed, _ROWS_SEARCHED) if len(_unlabelled([row], predicted)[0]) > 1)
    rows = _chosen(shared, check_int("num_packs", num_packs), wants_images=images is not None)
    if not rows:
        raise DataError(f"none of the first {_ROWS_SEARCHED} rows holds two examples, so there is nothing to verify")
    if is_masked_lm(model):  # with nothing to predict, the collator masks nothing
        rows = [{**row, c.LABELS: [c.IGNORE] * len(row[c.INPUT_IDS])} for row in rows]
    limit = tolerance or tolerance_of(unwrap(model))
    if is_classifier(model):
        return _verify_classifier(model, collate(rows), _unlabelled(rows, INPUT), limit, gradients)
    packs = packs_in(rows, [c.TOKEN_TYPE_IDS], predicted)
    batch = collate(rows)
    alone = [_inputs_alone(example, images) for example in _flat(packs)]
    changed = _with_first_examples_changed(batch, packs, images)
    places = _locate(batch, packs, predicted.tokens)

    with evaluating(model):
        with torch.no_grad():
            difference = _compare_outputs(model, batch, changed, alone, places, limit)
        _check_first_labels(model, batch, places)
        gradient_difference = _compare_gradients(unwrap(model), batch, alone, places, limit) if gradients else None
    return Verification(len(packs), len(_flat(packs)), difference, limit, gradient_difference)


def _chosen(rows: Iterator[Row], count: int, wants_images: bool) -> list[Batch]:
    """The first rows, and where there are images, the first that have some."""
    chosen, others = [], list[Row]()
    for row in rows:
        if not wants_images or any(c.IMAGES in example for example in _unlabelled([row], INPUT)[0]):
            chosen.append(row)
        elif len(others) < count:
            others.append(row)
        if len(chosen) == count:
            break
    return [dict(row) for row in [*chosen, *others][:count]]


def _unlabelled(rows: Sequence[Row], predicted: TokenSequence) -> list[Pack]:
    """A classifier's labels are not one for each token. A pair cannot do without its own."""
    bare = rows if predicted == TARGET else [{**row, c.LABELS: None} for row in rows]
    return packs_in(bare, [c.TOKEN_TYPE_IDS], predicted)


def _verify_classifier(
    model: torch.nn.Module, batch: Row, packs: list[Pack], limit: float, gradients: bool
) -> Verification:
    inputs = {name: value for name, value in batch.items() if name != c.LABELS}
    examples = [{name: torch.from_numpy(ids.astype(np.int64))[None] for name, ids in e.items()} for e in _flat(packs)]
    sample, gradient_difference = GradientSample(model), None
    with evaluating(model), cache_off(model):
        with torch.no_grad():
            together, alone = outputs_of(model, inputs), torch.cat([outputs_of(model, each) for each in examples])
        if together.shape != alone.shape:
            raise IsolationError(
                f"the model gives {len(together)} outputs for {len(alone)} examples: use PackedCollator"
            )
        if gradients and sample.weights:
            with as_in_training(model):
                packed = sample.of([outputs_of(model, inputs)])
                gradient_difference = error_of(packed, sample.of(outputs_of(model, each) for each in examples))
    # A few scores may lie close together, so they are judged by their size and not by their spread.
    difference = float((together - alone).float().norm() / alone.float().norm().clamp(min=1e-12))
    if not difference <= limit or (gradient_difference or 0) > _GRADIENT_ALLOWANCE * limit:
        raise IsolationError(
            f"examples come out differently in a pack: outputs differ by {difference:.2g} and gradients by "
            f"{gradient_difference or 0:.2g} (tolerance {limit:.2g})"
        )
    return Verification(len(packs), len(examples), difference, limit, gradient_difference)


def _compare_outputs(
    model: torch.nn.Module, batch: Row, other: Row, alone: list[Batch], places: list[list[slice]], limit: float
) -> float:
    """``other`` is the batch with each pack's first example changed."""
    together = _outputs(model, batch)
    pairs = zip(_flat(places), alone, strict=True)
    difference = max(error_of(together[place], _outputs_alone(model, example)) for place, example in pairs)
    changed = _outputs(model, other)
    influence = max(error_of(changed[place], together[place]) for pack in places for place in pack[1:])
    if difference > limit or influence > influence_tolerance(limit):
        fault = (
            "examples see each other" if influence > FLOAT32_TOLERANCE else "examples come out differently in a pack"
        )
        raise IsolationError(
            f"{fault}: outputs differ by {difference:.2g} (tolerance {limit:.2g}). "
            f"Likely cause: {_cause(model, batch, places)}"
        )
    return difference


def _compare_gradients(
    model: torch.nn.Module, batch: Row, examples: list[Batch], places: list[list[slice]], limit: float
) -> float | None:
    """None if the model has nothing to train."""
    sample = GradientSample(model)
    if not sample.weights or torch.is_inference_mode_enabled():
        return None
    with as_in_training(model):
        outputs = _outputs(model, batch)
        together = sample.of([torch.cat([outputs[place] for place in _flat(places)])])
        del outputs
        alone = sample.of(_outputs_alone(model, example) for example in examples)
    difference = error_of(together, alone)
    if difference > _GRADIENT_ALLOWANCE * limit:
        raise IsolationError(
            f"the outputs are right, but the gradients differ by {difference:.2g} (tolerance "
            f"{_GRADIENT_ALLOWANCE * limit:.2g}). Likely cause: a backward pass that ignores the boundaries, as when a "
            "checkpointed layer is run again without them"
        )
    return difference


def _flat(nested: Sequence[Sequence[_T]]) -> list[_T]:
    return [item for group in nested for item in group]


def _locate(batch: Row, packs: list[Pack], name: str) -> list[list[slice]]:
    """Where each example lies in the flattened batch, however the collator padded or joined the packs."""
    tokens, position, places = batch[name].flatten().cpu().numpy(), 0, []
    for pack in packs:
        wanted = np.concatenate([example[name] for example in pack])
        starts = position + np.flatnonzero(tokens[position:] == wanted[0])
        found = next((int(i) for i in starts if np.array_equal(tokens[i : i + len(wanted)], wanted)), None)
        if found is None:
            raise IsolationError(f"the collator cut or changed the {name} of a pack")
        edges = list(accumulate((len(example[name]) for example in pack), initial=found))
        places.append([slice(start, stop) for start, stop in pairwise(edges)])
        position = edges[-1]
    return places


def _inputs_alone(example: Arrays, images: ImageInputs | None) -> Batch:
    """With no positions, so that the model works them out itself."""
    arrays = dict(example)
    files = take_images([arrays], images)
    pixels = images.inputs([arrays], files) if images and any(files) else {}
    return {name: torch.from_numpy(ids.astype(np.int64))[None] for name, ids in arrays.items()} | pixels


def _outputs_alone(model: torch.nn.Module, inputs: Batch) -> torch.Tensor:
    with cache_off(model):
        return _outputs(model, inputs)


def _with_first_examples_changed(batch: Row, packs: list[Pack], images: ImageInputs | None) -> Batch:
    """The tokens that stand for pixels stay, since the model counts them."""
    ids = batch[c.INPUT_IDS].clone().contiguous()
    is_text = ~torch.isin(ids, torch.tensor([] if images is None else images.pixel_ids, dtype=ids.dtype))
    low, high = ids[is_text].min(), ids[is_text].max()
    for first, *_ in _locate(batch, packs, c.INPUT_IDS):
        own = ids.view(-1)[first]
        ids.view(-1)[first] = torch.where(is_text.view(-1)[first], torch.where(own == high, low, high), own)
    return {**batch, c.INPUT_IDS: ids}


def _outputs(model: torch.nn.Module, batch: Row) -> torch.Tensor:
    """One vector for each token of the flattened batch."""
    needs_labels = config_of(model).is_encoder_decoder
    inputs = {name: value for name, value in batch.items() if needs_labels or name != c.LABELS}
    return outputs_of(model, inputs).flatten(0, 1)


def _check_first_labels(model: torch.nn.Module, batch: Row, places: list[list[slice]]) -> None:
    if c.LABELS not in batch or not architecture_of(model).shifts_labels:
        return
    width = batch[c.LABELS].shape[-1]
    if any(batch[c.LABELS].flatten()[place.start] != c.IGNORE for place in _flat(places) if place.start % width):
        raise IsolationError("an example's first label is not -100, so it is predicted from the example before it")


def _cause(model: torch.nn.Module, batch: Row, places: list[list[slice]]) -> str:
    try:
        architecture = architecture_of(model)
    except IsolationError as error:
        return str(error)
    mask: Any = batch.get(c.ATTENTION_MASK)
    positions = batch.get(c.POSITION_IDS)
    dimensions = getattr(mask, "ndim", None)
    if architecture.encoder_decoder:
        return "packed pairs need PackedCollator(model), which gives each pair its own masks and decoder inputs"
    if dimensions == 2:
        return "the batch has a 2D attention_mask, which switches off the detection of packed rows"
    if positions is None:
        return "the batch has no position_ids"
    starts = {int(positions.flatten()[place.start]) for place in _flat(places)}
    if starts != {architecture.position_start}:
        return f"position_ids must restart at {architecture.position_start} for each example"
    if dimensions == 4 and not mask.is_floating_point():
        return "the 4D mask holds booleans, which eager attention adds to the scores; it must hold additive floats"
    if dimensions == 4 and getattr(text_config_of(model), "sliding_window", None):
        return "one 4D mask overrides the model's sliding windows; it needs a mask for each type of layer"
    if mask is None and architecture.isolation == "mask":
        return "this model does not find examples from position_ids; it needs a 4D mask"
    if mask is None and architecture.needs_preparing and installation_of(unwrap(model)) is None:
        return "this model keeps examples apart only after hp.prepare(model)"
    if mask is None and batch.get("use_cache", getattr(config_of(model).get_text_config(), "use_cache", False)):
        return "the cache is on, which switches off the detection of packed rows; pass use_cache=False"
    return "a layer mixes tokens in a way that masks do not reach; use dataset.bucket(...) with PaddingCollator"
