"""Widths and heights from columns, or from image headers without decoding a pixel."""

import io
from collections.abc import Callable
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hf_packing.core.errors import SetupError
from hf_packing.core.image_header import upright_size
from hf_packing.core.types import Json
from hf_packing.tables.lists import is_list, is_number, to_numpy

Opener = Callable[[str, str], IO[bytes]]


def image_sizes(batch: pa.RecordBatch, column: str | tuple[str, str], open_file: Opener) -> NDArray[np.float64]:
    """A ``(width, height)`` row for each image, with NaN where it is unknown."""
    names = [column] if isinstance(column, str) else list(column)
    arrays = [batch[name] if name in batch.schema.names else pa.nulls(len(batch)) for name in names]
    if len(arrays) == 2:
        for name, array in zip(names, arrays, strict=True):
            if not (is_number(array.type) or pa.types.is_null(array.type)):
                raise SetupError(f"column {name!r} must hold numbers, but its type is {array.type}")
        return np.column_stack([to_numpy(array.cast(pa.float64(), safe=False)) for array in arrays])
    (array,) = arrays
    if is_number(array.type) or (is_list(array.type) and not is_number(array.type.value_type)):
        raise SetupError(f"column {column!r} must hold images, paths or [width, height], but its type is {array.type}")
    sizes = [_size(scalar.as_py(), open_file) or (np.nan, np.nan) for scalar in array]
    return np.array(sizes, np.float64).reshape(-1, 2)


def _size(value: Json, open_file: Opener) -> tuple[float, float] | None:
    if isinstance(value, list):
        return (value[0], value[1]) if len(value) == 2 and None not in value else None
    stored = (value.get("bytes") or value.get("path")) if isinstance(value, dict) else value
    if not stored:
        return None
    try:
        with io.BytesIO(stored) if isinstance(stored, bytes) else open_file(stored, "rb") as file:
            return upright_size(file)
    except (OSError, ValueError):
        return None
