"""What the collators share: the examples in a row, their columns as NumPy arrays, and padding."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError, IsolationError
from hf_packing.core.ragged import Ints, Numbers
from hf_packing.core.schema import INPUT, TARGET, Role, Schema, TokenSequence, check_one_tokenizer, merged
from hf_packing.core.stamp import declared_by
from hf_packing.core.structure import example_edges
from hf_packing.training.batches.layout import Row
from hf_packing.training.batches.loss import Arrays
from hf_packing.training.collators.images import images_in

Pack = list[Arrays]
LOST_COLUMNS = "these rows are packs that have lost their boundaries: keep position_ids or seq_lengths"
#: Those that the collators read, though no model's ``forward`` names them.
COLUMNS_READ = {c.SEQ_LENGTHS, c.TARGET_SEQ_LENGTHS, c.POSITION_IDS, c.ATTENTION_MASK, c.LOSS_WEIGHTS, c.IMAGES}
COLUMNS_READ |= {*c.LOSS_MASKS, c.IS_FILLER, *c.BUCKET_SHAPES}


def declared_in(row: Row) -> Schema:
    """What the row's template declares. Packs, and rows that went through ``Trainer``, have no stamp."""
    return declared_by(str(row.get(c.ENCODED_WITH) or ""))


def as_declared(rows: Sequence[Row]) -> list[Row]:
    """The rows without the columns that their templates left aside. Raises ``DataError`` for two tokenizers."""
    schemas = [declared_in(row) for row in rows]
    check_one_tokenizer(merged(schemas))
    return [
        {name: row[name] for name in row if schema.role_of(name) != Role.IGNORED or _fits_the_ids(row, name)}
        for row, schema in zip(rows, schemas, strict=True)
    ]


def _fits_the_ids(row: Row, name: str) -> bool:
    """Then a later step has filled the column anew."""
    is_per_token = name in (*c.LOSS_MASKS, c.LOSS_WEIGHTS, c.ATTENTION_MASK)
    return is_per_token and np.shape(row[name]) == np.shape(row.get(c.INPUT_IDS, ()))


def token_arrays(row: Row, extra: Sequence[str], aligned_labels: bool) -> Arrays:
    """The per-token columns without padding, with any loss masks folded into ``labels``."""
    if c.INPUT_IDS not in row:
        raise DataError(f"a row has no input_ids, only {list(row)}: encode the rows first, with .map(template)")
    names = [c.INPUT_IDS, c.ATTENTION_MASK, *c.LOSS_MASKS, c.LOSS_WEIGHTS, *extra]
    if aligned_labels:
        names.append(c.LABELS)
    arrays = {name: np.array(np.asarray(row[name])) for name in names if row.get(name) is not None}
    ids = arrays.setdefault(c.INPUT_IDS, np.zeros(0, np.int64))
    for name, values in arrays.items():
        if values.shape != ids.shape or values.ndim != 1:
            raise DataError(f"column {name!r} has shape {values.shape}, but input_ids has {ids.shape}")
    for name in (name for name in c.LOSS_MASKS if name in arrays):
        arrays[c.LABELS] = np.where(arrays[name], arrays.get(c.LABELS, ids).astype(np.int64), c.IGNORE)
        if arrays[name].dtype.kind == "f" and not np.isin(arrays[name], (0, 1)).all():
            raise DataError(
                f"column {name!r} holds a fraction. If these are weights, name the column {c.LOSS_WEIGHTS!r}"
            )
    real = arrays.pop(c.ATTENTION_MASK, np.ones(len(ids))).astype(bool)
    return {
        name: values[real] for name, values in arrays.items() if name in (c.INPUT_IDS, c.LABELS, c.LOSS_WEIGHTS, *extra)
    }


def target_array(labels: ArrayLike) -> Ints:
    """A decoder's target without the -100 that pads it."""
    array = np.asarray(labels).astype(np.int64)
    trained = np.flatnonzero(array != c.IGNORE)
    return array[trained[0] : trained[-1] + 1] if len(trained) else array


def padded_width(longest: int, fixed: int | None, multiple: int | None) -> int:
    if fixed is not None and longest > fixed:
        raise DataError(f"a row has {longest} tokens, more than the {fixed} that it is to be padded to")
    return -(-(fixed or longest) // (multiple or 1)) * (multiple or 1)


def padded(rows: Sequence[Numbers], width: int, value: int, side: str = "right") -> torch.Tensor:
    is_float = any(row.dtype.kind == "f" and len(row) for row in rows)
    result = np.full((len(rows), width), value, np.float32 if is_float else np.int64)
    for line, row in zip(result, rows, strict=True):
        start = 0 if side == "right" else width - len(row)
        line[start : start + len(row)] = row
    return torch.from_numpy(result)


def packs_in(rows: Sequence[Row], extra: Sequence[str], label_sequence: TokenSequence) -> list[Pack]:
    """Each packed row is a pack. Unpacked rows together are one. The model decides what ``labels`` follow."""
    if not rows:
        raise DataError("there are no rows to collate")
    if c.IS_FILLER in rows[0]:
        raise DataError("these rows are batches from bucket, which PaddingCollator takes")
    packs = [_examples_in(row, extra, label_sequence) for row in rows]
    if not all(_has_boundaries(row) and c.DROP_REASON not in row for row in rows):
        packs = [[example for pack in packs for example in pack]]
    if not all(packs):
        raise DataError("a batch holds only rows that failed to encode; pack or bucket drops those")
    return packs


def _has_boundaries(row: Row) -> bool:
    return row.get(c.SEQ_LENGTHS) is not None or row.get(c.POSITION_IDS) is not None


def _examples_in(row: Row, extra: Sequence[str], label_sequence: TokenSequence) -> Pack:
    if label_sequence == INPUT and (c.TARGET_SEQ_LENGTHS in row or TARGET in declared_in(row).sequences):
        raise DataError("these rows are source and target pairs, but the model is not an encoder-decoder")
    if label_sequence == TARGET and row.get(c.LOSS_WEIGHTS) is not None:
        raise DataError("loss_weights are for the labels of a decoder or an encoder, not for the target of a pair")
    arrays = token_arrays(row, [*extra, c.POSITION_IDS], aligned_labels=label_sequence == INPUT)
    positions, count = arrays.pop(c.POSITION_IDS, None), len(arrays[c.INPUT_IDS])
    if not count:
        return []
    edges = example_edges(count, row.get(c.SEQ_LENGTHS), positions, c.SEQ_LENGTHS)
    examples = [{name: values[a:b] for name, values in arrays.items()} for a, b in pairwise(edges.tolist())]
    if label_sequence == TARGET:
        for example, target in zip(examples, _targets(row, len(examples)), strict=True):
            example[c.LABELS] = target
    for example, files in zip(examples, images_in(row, len(examples)), strict=True):
        if files:  # `take_images` takes them out again
            example[c.IMAGES] = np.array(files, object)
    return examples


def _targets(row: Row, count: int) -> list[Ints]:
    if row.get(c.LABELS) is None or (count > 1 and row.get(c.TARGET_SEQ_LENGTHS) is None):
        raise DataError(
            "an encoder-decoder model needs pairs: encode with Seq2SeqTemplate, and pack with max_target_length"
        )
    if row.get(c.TARGET_SEQ_LENGTHS) is None:
        return [target_array(row[c.LABELS])]
    labels = np.asarray(row[c.LABELS]).astype(np.int64)
    return np.split(labels, example_edges(len(labels), row[c.TARGET_SEQ_LENGTHS], None, c.TARGET_SEQ_LENGTHS)[1:-1])


def refuse_lost_boundaries(rows: Sequence[Row]) -> None:
    """A pack without ``position_ids`` and ``seq_lengths`` looks like one long example."""
    if any(_has_lone_gaps(row) for row in rows if not _has_boundaries(row) and c.DROP_REASON not in row):
        raise IsolationError(LOST_COLUMNS)


def _has_lone_gaps(row: Row) -> bool:
    """Whether the labels are the tokens but for single -100s, at the start and further in, as ``pack`` leaves them."""
    if row.get(c.LABELS) is None or np.shape(row[c.LABELS]) != np.shape(row[c.INPUT_IDS]):
        return False
    labels = np.asarray(row[c.LABELS])
    gaps = np.flatnonzero(labels != np.asarray(row[c.INPUT_IDS]))
    lone = len(gaps) > 1 and gaps[0] == 0 and (np.diff(gaps, append=len(labels)) > 1).all()
    return bool(lone and (labels[gaps] == c.IGNORE).all())


def example_values(rows: Sequence[Row], name: str) -> torch.Tensor:
    """One value for each example of the rows, from a column that ``pack`` has kept or that unpacked rows have."""
    values = []
    for row in rows:
        if row.get(name) is None:
            raise DataError(
                f"the rows lack a value of {name!r} for each example: pack them with keep_columns=[{name!r}]"
            )
        count, given = count_examples(row), np.asarray(row[name])
        is_pack = _has_boundaries(row) and c.DROP_REASON not in row
        if given.dtype.kind not in "biuf" or (is_pack and given.shape[:1] != (count,)):
            raise DataError(f"column {name!r} must hold one number, or one list of numbers, for each example")
        values += list(given) if is_pack else [given] * count
    stacked = torch.from_numpy(np.array(values))
    return stacked.float() if stacked.is_floating_point() else stacked


def count_examples(row: Row) -> int:
    names = (c.INPUT_IDS, c.ATTENTION_MASK, c.POSITION_IDS, c.SEQ_LENGTHS)
    return len(_examples_in({name: row.get(name) for name in names}, [], INPUT))


def class_column(rows: Sequence[Row]) -> str | None:
    """The column of the examples' classes or scores. ``labels`` is not, where it has a value for each token."""
    if rows[0].get("label") is not None:
        return "label"
    labels = rows[0].get(c.LABELS)
    if labels is None:
        return None
    is_one_each = _has_boundaries(rows[0]) and np.shape(labels)[:1] == (count_examples(rows[0]),)
    return c.LABELS if is_one_each or np.shape(labels) != np.shape(rows[0][c.INPUT_IDS]) else None
