"""Encoded rows as columns: one row out for each row in, with empty token columns where it failed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import RowError
from hf_packing.core.image_files import IMAGES_OF_EXAMPLES
from hf_packing.core.ragged import offsets_of
from hf_packing.templates.encoding import Encoding, Outcome
from hf_packing.templates.rows import InputRow

_NOTE_TYPES = {
    c.DROP_REASON: pa.string(),
    c.TRUNCATED_TOKENS: pa.int64(),
    c.ENCODED_WITH: pa.string(),
    c.HAS_MARKERS: pa.bool_(),
    c.REMARKS: pa.string(),
}


@dataclass(frozen=True)
class OutputColumns:
    """The columns that one template writes."""

    #: The list columns, with the NumPy type of their values.
    lists: Mapping[str, str]
    notes: Sequence[str]
    stamp: str
    has_images: bool = False

    @property
    def schema(self) -> pa.Schema:
        lists = {name: pa.list_(pa.from_numpy_dtype(np.dtype(dtype))) for name, dtype in self.lists.items()}
        images = {c.IMAGES: IMAGES_OF_EXAMPLES} if self.has_images else {}
        return pa.schema(lists | images | {name: _NOTE_TYPES[name] for name in self.notes})

    def as_dict(self, outcomes: Sequence[Outcome], rows: Sequence[InputRow]) -> dict[str, list[Any]]:
        # Typed arrays, empty ones too, let `datasets` infer the features even if the first rows all fail.
        lists = {
            name: [item.column(name) if isinstance(item, Encoding) else np.zeros(0, dtype) for item in outcomes]
            for name, dtype in self.lists.items()
        }
        images = (
            {c.IMAGES: [item.images if isinstance(item, Encoding) else [] for item in outcomes]}
            if self.has_images
            else {}
        )
        return lists | images | {name: self._note(name, outcomes, rows) for name in self.notes}

    def as_table(self, outcomes: Sequence[Outcome], rows: Sequence[InputRow]) -> pa.Table:
        columns: dict[str, Any] = self.as_dict(outcomes, rows)
        for name in self.lists:
            offsets = offsets_of(np.fromiter(map(len, columns[name]), np.int64, len(outcomes)))
            columns[name] = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), np.concatenate(columns[name]))
        return pa.table(columns, self.schema)

    def _note(self, name: str, outcomes: Sequence[Outcome], rows: Sequence[InputRow]) -> list[Any]:
        if name == c.DROP_REASON:
            return [item.reason if isinstance(item, RowError) else "" for item in outcomes]
        if name == c.TRUNCATED_TOKENS:
            return [item.truncated_tokens if isinstance(item, Encoding) else 0 for item in outcomes]
        if name == c.HAS_MARKERS:
            return [isinstance(item, Encoding) and item.has_markers for item in outcomes]
        if name == c.REMARKS:
            return [
                _remarks(frozenset(row.ignored), tuple(row.counts.items()))
                if isinstance(item, Encoding) and (row.ignored or row.counts)
                else ""
                for item, row in zip(outcomes, rows, strict=True)
            ]
        return [self.stamp] * len(outcomes)


@lru_cache(maxsize=256)
def _remarks(ignored: frozenset[str], counts: tuple[tuple[str, int], ...]) -> str:
    return json.dumps({"ignored": sorted(ignored), **dict(counts)})
