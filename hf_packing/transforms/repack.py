"""Other packs of a packed ``Dataset``'s examples, for each epoch of a trainer. Nothing is written."""

from collections.abc import Collection
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features
from datasets.formatting import get_formatter

from hf_packing.compat.datasets import row_selection
from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.core.ragged import offsets_of, ranges
from hf_packing.core.schema import Role
from hf_packing.core.structure import find_ties
from hf_packing.executors.sampling import cached_sample
from hf_packing.planning.plan import PlanOptions
from hf_packing.stored.description import records_in
from hf_packing.stored.record import Record
from hf_packing.tables.examples import TIED, Examples, Groups
from hf_packing.tables.inference import schema_of_packs
from hf_packing.tables.lists import Lists, one_batch
from hf_packing.tables.source import Source
from hf_packing.tables.structure import structure_of
from hf_packing.tables.unpack import unpacked_table
from hf_packing.transforms.pack import Packer, PackOptions, spread_groups

# Pairs and further limits are planned with chance, and one plan may need a pack more than another.
_TRIES = 4


class Repacker:
    """Plans as many packs as the dataset has, under the options that made it. Memory is a few integers an example."""

    def __init__(self, dataset: Dataset, packer: Packer) -> None:
        self.dataset = dataset
        self.packer = packer

    @classmethod
    def of(cls, dataset: Dataset, needed: Collection[str]) -> "Repacker | None":
        """None where the packs must stay as they are.

        That is where their options are unknown or keep the order, or a ``needed`` column has one value for a pack.
        """
        records = records_in(dataset.info.description)
        has_packs = {c.INPUT_IDS, c.SEQ_LENGTHS} <= set(dataset.column_names) and c.DROP_REASON not in dataset.features
        if not has_packs or len(records) != 1 or records[0].options["transform"] != "pack":
            return None
        options = _options_of(records[0], c.POSITION_IDS in dataset.column_names)
        if options.plan.keeps_order or dataset.format["type"] == "custom":
            return None
        sample = cached_sample(dataset)
        if options.position_ids and not _counts_positions(sample.batch):
            return None
        schema = schema_of_packs(sample.survey)
        of_examples = {name: column for name, column in schema.columns.items() if column.role != Role.PACK}
        planned_by = [c.INPUT_IDS, *filter(None, [options.group_by]), *(options.plan.limits or ())]
        if any(name in needed for name in schema.with_role(Role.PACK)) or not of_examples.keys() >= set(planned_by):
            return None
        types = dataset.features.arrow_schema
        columns = {
            name: replace(column, type=types.field(name).type.value_type) for name, column in of_examples.items()
        }
        features = Features({name: dataset.features[name].feature for name in schema.with_role(Role.EXAMPLE)})
        return cls(dataset, Packer(replace(schema, columns=columns), features, options))

    def __getstate__(self) -> dict[str, object]:
        """A worker maps the dataset's files itself."""
        return {"dataset": self.dataset, "packer": self.packer}

    def plan(self, seed: tuple[int, ...]) -> Groups | None:
        """None if the examples do not go into as many packs again, as when rows were edited after packing."""
        try:
            examples = self._examples()
            for attempt in range(_TRIES):
                groups = self.packer.plan(examples, (attempt, *seed), Record({}))
                if len(groups) <= len(self.dataset):
                    groups = spread_groups(groups, len(self.dataset) - len(groups))
                    ties = {name: values for name, values in groups.examples.facts.items() if name == TIED}
                    return Groups(replace(groups.examples, facts=ties), groups.offsets)
        except DataError:
            pass
        return None

    def build(self, groups: Groups) -> pa.Table:
        return self.packer.build(self._source, groups)

    def rows(self, groups: Groups) -> list[dict[str, Any]]:
        """In the dataset's own format."""
        table, style = self.build(groups), self.dataset.format
        table = table.select([name for name in style["columns"] if name in table.column_names])
        formatter = get_formatter(style["type"], features=self.dataset.features, **style["format_kwargs"])
        return [formatter.format_row(table.slice(row, 1)) for row in range(len(table))]

    @cached_property
    def _source(self) -> Source:
        """A row for each stored example. Its columns are views of the dataset's."""
        return Source([self._unpacked(batch) for batch in self.dataset.data.table.to_batches() if len(batch)])

    def _unpacked(self, packs: pa.RecordBatch) -> pa.RecordBatch:
        table = unpacked_table(packs, self.packer.schema)
        if self.packer.schema.has_bundles:
            ties = find_ties(structure_of(packs), Lists.of(packs[c.BUNDLE_SIZES]).ragged())
            table = table.append_column(TIED, pa.array(ties))
        return one_batch(table)

    def _examples(self) -> Examples:
        parts = [self.packer.find_again(batch) for batch in self._source.batches]
        examples = replace(Examples.concat(parts), rows=np.arange(self._source.first_rows[-1]))
        selection = row_selection(self.dataset)
        if selection is None:
            return examples
        counts = np.concatenate([Lists.of(chunk).lengths for chunk in self.dataset.data[c.SEQ_LENGTHS].chunks])
        return examples[ranges(offsets_of(counts)[selection], counts[selection])]


def _counts_positions(packs: pa.RecordBatch) -> bool:
    """Whether the ``position_ids`` are still those that ``pack`` writes."""
    return np.array_equal(Lists.of(packs[c.POSITION_IDS]).numbers(), ranges(0, structure_of(packs).lengths))


def _options_of(record: Record, position_ids: bool) -> PackOptions:
    stored = record.options
    plan = PlanOptions(**{each.name: stored[each.name] for each in fields(PlanOptions) if each.name in stored})
    gathering = {name: stored[name] for name in ("share_prefixes", "group_by") if name in stored}
    return PackOptions(plan, position_ids=position_ids, **gathering)
