"""Any row as rows of one example each, so that a collator can be given any choice of them."""

from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.core.structure import example_edges
from hf_packing.training.batches.layout import Batch, Row
from hf_packing.training.collators.images import images_in

#: Examples that stay in one pass. Most bundles have one.
Bundle = list[Batch]
_OF_THE_ROW = (c.SEQ_LENGTHS, c.BUNDLE_SIZES, c.ATTENTION_MASK, *c.BUCKET_SHAPES)


def has_tokens(row: Row) -> bool:
    """A row that failed in its template has none."""
    if c.INPUT_IDS not in row:
        raise DataError(f"a row has no input_ids, only {list(row)}: encode the rows first, with .encode(template)")
    return row[c.INPUT_IDS] is not None and len(row[c.INPUT_IDS]) > 0


def bundles_in(row: Row, per_token: Collection[str] = ()) -> list[Bundle]:
    """A bucket's fillers are left out. ``per_token`` names further columns that have a value for each token."""
    if c.IS_FILLER in row:
        names = [name for name in row if name not in (c.IS_FILLER, *c.BUCKET_SHAPES)]
        real = [number for number, is_filler in enumerate(row[c.IS_FILLER]) if not is_filler]
        return [[{name: row[name][number] for name in names}] for number in real]
    if row.get(c.SEQ_LENGTHS) is None and np.ndim(row.get(c.POSITION_IDS, 0)) != 1:
        return [[dict(row)]]
    examples, sizes = _examples_in_pack(row, {*c.ALWAYS_PER_TOKEN, *per_token}), row.get(c.BUNDLE_SIZES)
    if sizes is None or not len(sizes):
        return [[example] for example in examples]
    edges = example_edges(len(examples), sizes, None, c.BUNDLE_SIZES).tolist()
    return [examples[start:stop] for start, stop in pairwise(edges) if stop > start]


def _examples_in_pack(row: Row, per_token: set[str]) -> list[Batch]:
    stored, mask, positions = len(row[c.INPUT_IDS]), row.get(c.ATTENTION_MASK), row.get(c.POSITION_IDS)
    real = np.flatnonzero(np.asarray(mask)) if _length(mask) == stored else np.arange(stored)
    positions = np.asarray(positions)[real] if _length(positions) == stored else None
    edges = example_edges(len(real), row.get(c.SEQ_LENGTHS), positions, c.SEQ_LENGTHS).tolist()
    count, targets = len(edges) - 1, row.get(c.TARGET_SEQ_LENGTHS)

    def by_example(name: str, value: Any) -> list[Any]:
        if name == c.IMAGES:
            return images_in(row, count)
        if name == c.TARGET_SEQ_LENGTHS and targets is not None:
            return [[int(length)] for length in targets]
        if name == c.LABELS and targets is not None:
            return [value[a:b] for a, b in pairwise(example_edges(len(value), targets, None, c.TARGET_SEQ_LENGTHS))]
        # The other columns of a row that a template has encoded belong to the whole row.
        is_one_each = _length(value) == count and c.DROP_REASON not in row
        if _length(value) == stored and (name in per_token or not is_one_each):
            value = value if len(real) == stored else np.asarray(value)[real]
            return [value[start:stop] for start, stop in pairwise(edges)]
        return list(value) if is_one_each else [value] * count

    columns = {name: by_example(name, row[name]) for name in row if name not in _OF_THE_ROW}
    if any(len(values) != count for values in columns.values()):
        raise DataError(f"a pack has {count} sources, but another number of targets in {c.TARGET_SEQ_LENGTHS}")
    # By this column the collators know an example from a pack, and join it with the others.
    columns.setdefault(c.DROP_REASON, [""] * count)
    numbers = [number for number in range(count) if edges[number + 1] > edges[number]]
    return [{name: values[number] for name, values in columns.items()} for number in numbers]


def _length(value: Any) -> int | None:
    """None for anything but a list or an array."""
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else None
