"""A batch of rows on its way to becoming examples."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.core.ledger import Ledger
from hf_packing.core.ragged import Flags, Ints, group_sums
from hf_packing.core.schema import Role, Schema
from hf_packing.tables.examples import Examples
from hf_packing.tables.lists import Lists, column_or_nulls, has_values


class Block:
    """The rows with their schema, and the means to refuse or drop one under its number in the user's dataset."""

    def __init__(self, batch: pa.RecordBatch, numbers: Ints, schema: Schema, ledger: Ledger) -> None:
        self.batch = batch
        self.numbers = numbers
        self.schema = schema
        self.ledger = ledger
        self.token_columns = {name: self.lists(name) for name in schema.with_role(Role.TOKEN)}
        #: Of ``input_ids``. A row with none has failed.
        self.lengths = self.token_columns[c.INPUT_IDS].lengths
        self.usable = self.lengths > 0

    def has(self, name: str) -> bool:
        return has_values(self.batch, name) and self.schema.role_of(name) != Role.IGNORED

    def lists(self, name: str) -> Lists:
        return Lists.of(column_or_nulls(self.batch, name))

    def error(self, row: int, problem: str) -> DataError:
        return DataError(f"row {self.numbers[row]}: {problem}")

    def refuse_rows(self, is_faulty: Flags, problem: Callable[[int], str] | str, rows: Ints | None = None) -> None:
        """Raise for the first fault, if there is one. The flags are for ``rows``, or else for all rows in order."""
        if is_faulty.any():
            index = int(np.argmax(is_faulty))
            row = index if rows is None else int(rows[index])
            raise self.error(row, problem if isinstance(problem, str) else problem(index))

    def drop(self, examples: Examples, is_lost: Flags, reason: str) -> Examples:
        """The examples that are left. A bundle goes as a whole, and counts once."""
        if not is_lost.any():
            return examples
        bundles, counted = examples.bundles, examples.rows[is_lost]
        if bundles is not None:
            is_lost_bundle = group_sums(is_lost, bundles) > 0
            is_lost, counted = np.repeat(is_lost_bundle, np.diff(bundles)), examples.rows[bundles[:-1][is_lost_bundle]]
        self.ledger.drop(reason, self.numbers[counted])
        return examples[~is_lost]
