"""What ``bucket`` goes by: length, image size, or the value of a column or a function."""

import hashlib
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Features
from datasets.utils.file_utils import xopen
from numpy.typing import NDArray

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError, SetupError
from hf_packing.core.types import Json, JsonObject
from hf_packing.executors.sampling import Sample
from hf_packing.executors.stream.convert import as_rows
from hf_packing.planning.aspect import AspectRatio
from hf_packing.planning.batches import BatchLimits
from hf_packing.tables.image_sizes import image_sizes
from hf_packing.tables.lists import Lists, is_list

By = str | AspectRatio | Callable[[JsonObject], Any] | None
LENGTH, IMAGE, SIZE, CATEGORY = "length", "image", "size", "category"


class Keys:
    """Two numbers for each row, NaN where it has no usable key."""

    def __init__(self, by: By, sample: Sample, limits: BatchLimits, categorical: bool | None) -> None:
        self.by = None if by == c.INPUT_IDS else by
        self.features = sample.features
        if by is None or isinstance(by, str):
            needed = [c.INPUT_IDS if by is None else by]
        elif isinstance(by, AspectRatio):
            needed = [by.column] if isinstance(by.column, str) else list(by.column)
        elif callable(by):
            needed = []
        else:
            raise SetupError(f"by must be a column name, a function or an AspectRatio, got {by!r}")
        missing = [name for name in needed if name not in sample.features]
        if missing:
            hint = ": encode the rows first, or pass by=" if by is None else ""
            raise SetupError(
                f"bucket needs the column {missing[0]!r}, but the columns are {list(sample.features)}{hint}"
            )
        if self.by is None or isinstance(by, AspectRatio):
            self.kind = LENGTH if self.by is None else IMAGE
        else:
            self.kind = CATEGORY if self._is_categorical(sample.batch, limits, categorical) else SIZE

    def of(self, batch: pa.RecordBatch) -> NDArray[np.float64]:
        if isinstance(self.by, AspectRatio):
            sizes = image_sizes(batch, self.by.column, xopen)
            return np.where(np.isfinite(sizes) & (sizes > 0), sizes, np.nan)
        number = _category_number if self.kind == CATEGORY else _size_number
        values = [np.nan if value is None else number(value) for value in self._values(batch)]
        return np.column_stack([np.array(values, np.float64), np.zeros(len(values))])

    def _values(self, batch: pa.RecordBatch) -> list[Any]:
        if callable(self.by):
            features = Features({name: self.features[name] for name in batch.schema.names if name in self.features})
            return [self.by(row) for row in as_rows(pa.Table.from_batches([batch]), features)]
        if self.by not in batch.schema.names:
            return [None] * len(batch)
        array = batch[self.by]
        return list(Lists.of(array).lengths.tolist() if is_list(array.type) else array.to_pylist())

    def _is_categorical(self, sample: pa.RecordBatch, limits: BatchLimits, categorical: bool | None) -> bool:
        if categorical is not None:
            return categorical
        feature = self.features[self.by] if isinstance(self.by, str) else None
        if isinstance(feature, ClassLabel) or hasattr(feature, "feature"):
            return isinstance(feature, ClassLabel)
        values = [value for value in self._values(sample) if value is not None]
        if any(isinstance(value, bool | np.bool_) or not isinstance(value, Real) for value in values):
            return True
        if limits.max_tokens or limits.num_buckets or not all(isinstance(value, Integral) for value in values):
            return False
        # Whole numbers that repeat this often make good batches as classes, even if they are sizes.
        return len(values) >= len(set(values)) * max(2, min(limits.batch_size or 0, 20) / 2)


def _category_number(value: Json) -> float:
    value = value.tolist() if hasattr(value, "tolist") else value
    return float(int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:6], "big"))


def _size_number(value: Json) -> float:
    if not isinstance(value, Real):
        raise DataError(f"`by` gave {value!r} where a number was expected; pass categorical=True for categories")
    return float(value) if np.isfinite(float(value)) else np.nan
