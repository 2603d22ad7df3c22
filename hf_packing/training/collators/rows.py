"""What the collators share: one row's schema and structure, its columns as NumPy arrays, and padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.core.ragged import Ints, Numbers
from hf_packing.core.schema import Role, Schema, check_one_tokenizer, merged
from hf_packing.core.stamp import declared_by

Row = Mapping[str, Any]
#: The arguments of a model's ``forward``: tensors, and a few numbers and flags.
Batch = dict[str, Any]
Arrays = dict[str, Numbers]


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
    return name in (*c.LOSS_MASKS, c.LOSS_WEIGHTS, c.ATTENTION_MASK) and np.shape(row[name]) == np.shape(
        row.get(c.INPUT_IDS, ())
    )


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
