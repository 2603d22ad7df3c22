"""What a dataset holds: packs, buckets, weights or images of ours, or other people's rows."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from datasets import Dataset, IterableDataset

from hf_packing.compat.nodes import has_our_steps, tree_of, walk
from hf_packing.core import columns as c
from hf_packing.executors.stream.grouping import grouping_runners
from hf_packing.executors.stream.reader import first_rows
from hf_packing.stored.description import records_in, stored_schemas_in
from hf_packing.stored.migrations import Stored

#: No other library writes columns of these names.
_OUR_NAMES = {c.IS_FILLER, c.IMAGES, c.TARGET_SEQ_LENGTHS, c.BUNDLE_SIZES, c.MIXED_FROM, c.ENCODED_WITH}


@dataclass(frozen=True)
class Contents:
    """What the rows of a dataset are."""

    columns: frozenset[str] = frozenset()
    #: Something other than the names ``seq_lengths`` and ``loss_weights`` shows that they are from this library.
    is_marked: bool = False
    is_our_stream: bool = False
    #: The options of the ``pack`` or ``bucket`` that made them, if known.
    made_with: Stored = field(default_factory=dict)

    @property
    def has_buckets(self) -> bool:
        return c.IS_FILLER in self.columns

    @property
    def has_packs(self) -> bool:
        has_boundaries = c.SEQ_LENGTHS in self.columns or self.made_with.get("transform") == "pack"
        return has_boundaries and c.INPUT_IDS in self.columns and not self.has_buckets

    @property
    def needs_our_collator(self) -> bool:
        has_more = self.has_packs or self.has_buckets or not self.columns.isdisjoint((c.LOSS_WEIGHTS, c.IMAGES))
        return has_more and c.INPUT_IDS in self.columns

    @property
    def is_ours(self) -> bool:
        """Whether a trainer's own loader would harm them."""
        return self.needs_our_collator or self.has_buckets or self.is_our_stream


def contents_of(dataset: Any, depth: int = 4) -> Contents:
    """It reads no row of other people's data, unless that has a column which we would read."""
    if isinstance(dataset, Dataset | IterableDataset):
        return _contents_of_datasets(dataset)
    if not depth or not _is_dataset(dataset):
        return Contents()
    if isinstance(dataset, list | tuple):
        first = next(iter(dataset), None)
        return _described(first, is_marked=False) if isinstance(first, Mapping) else contents_of(first, depth - 1)
    # torch's Subset and ConcatDataset, or a class of the user's around our data.
    for inner in (contents_of(value, depth - 1) for value in getattr(dataset, "__dict__", {}).values()):
        if inner.needs_our_collator:
            row = next(iter(dataset))  # without `__iter__`, that asks for row 0
            return _described(row, inner.is_marked, inner.made_with)
    return Contents()


def _is_dataset(value: object) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, Mapping | str)


def _contents_of_datasets(dataset: Dataset | IterableDataset) -> Contents:
    description, is_stream = dataset.info.description or "", isinstance(dataset, IterableDataset)
    made_with = [record.options for record in records_in(description)]
    made_with += [runner.job.options for runner in grouping_runners(dataset)] if is_stream else []
    is_our_stream = is_stream and (has_our_steps(tree_of(dataset)) or bool(made_with))
    is_marked = is_our_stream or bool(made_with or stored_schemas_in(description))
    names: Iterable[str] = dataset.column_names or ()
    if is_stream and not names:  # a `map` has lost them
        earlier = {name for node in walk(tree_of(dataset)) for name in node.features or ()}
        is_worth_a_read = is_marked or not earlier.isdisjoint((c.SEQ_LENGTHS, c.LOSS_WEIGHTS, *_OUR_NAMES))
        rows = first_rows(tree_of(dataset), 1, by_row=True) if is_worth_a_read else []
        row = rows[0] if rows else {}
    else:
        row = dict.fromkeys(names)
        if not is_marked and not row.keys().isdisjoint((c.SEQ_LENGTHS, c.LOSS_WEIGHTS)):
            row |= next(iter(dataset.with_format(None)), {})
    contents = _described(row, is_marked, made_with[0] if len(made_with) == 1 else {}, is_our_stream)
    shown = dataset[0] if contents.has_packs and not is_stream and len(dataset) else None
    if not isinstance(shown, Mapping):
        return contents
    # A format or a transform may hide the boundaries.
    return replace(contents, columns=frozenset(shown), made_with={**contents.made_with, "transform": "pack"})


def _described(row: Any, is_marked: bool, made_with: Stored | None = None, is_our_stream: bool = False) -> Contents:
    names = set(row) if isinstance(row, Mapping) else set()
    is_marked = is_marked or bool(names & _OUR_NAMES) or names >= {c.SEQ_LENGTHS, c.POSITION_IDS}
    if not is_marked:  # such a name may mean something else
        names -= {name for name in names & {c.SEQ_LENGTHS, c.LOSS_WEIGHTS} if not _is_list(row[name])}
    return Contents(frozenset(names), is_marked, is_our_stream, made_with or {})


def _is_list(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str) and getattr(value, "ndim", 1) == 1
