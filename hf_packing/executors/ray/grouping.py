"""Grouping on Ray. Each block is a window, and the carries of several blocks make a window of the next round.

A task writes its groups under a new name and returns that name with its ledger. Only returned names reach
the output, so a task that is retried adds neither rows nor counts twice.
"""

import json
import re
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_packing.core.errors import DataError, PackingError, SetupError
from hf_packing.core.ledger import Ledger
from hf_packing.core.ragged import blocks
from hf_packing.executors.dataset.grouping import find_all
from hf_packing.executors.grouper import Grouper, Window, settle
from hf_packing.stored.record import Record
from hf_packing.tables.build import example_table
from hf_packing.tables.examples import Examples, Groups
from hf_packing.tables.lists import from_bytes, one_batch, to_bytes
from hf_packing.tables.measure import measure
from hf_packing.tables.source import BLOCK_TOKENS, Source

if TYPE_CHECKING:
    from ray.data import Dataset as RayDataset

# How many blocks' carries are grouped together.
_FAN_IN = 8
_ROW_GROUP_TOKENS = 4 * BLOCK_TOKENS
_FILE, _LEDGER, _CARRY = "file", "ledger", "carry"


def group_blocks(
    rows: "RayDataset", grouper: Grouper, seed: int, folder: Path, block_rows: int
) -> tuple[list[Path], Ledger]:
    """Write the groups as Parquet into a folder that every worker can reach. Returns the files, and the ledger."""
    task, files, ledger = _Task(grouper, seed, folder, block_rows // 2), list[Path](), Ledger()

    def account_for(result: dict[str, str]) -> None:
        ledger.merge(_ledger_from_json(result[_LEDGER]))
        if result[_FILE]:
            files.append(folder / result[_FILE])

    results = rows.map_batches(task.first_round, batch_size=block_rows, batch_format="pyarrow").materialize()
    while True:
        for result in results.select_columns([_FILE, _LEDGER]).take_all():
            account_for(result)
        if results.count() <= _FAN_IN:
            break
        results = results.map_batches(task.later_round, batch_size=_FAN_IN, batch_format="pyarrow").materialize()
    carries = pa.concat_tables(results.iter_batches(batch_size=_FAN_IN, batch_format="pyarrow"))
    account_for(task.later_round(carries, emitted=ledger.totals["rows"]).to_pylist()[0])
    return files, ledger


def our_cause(error: Exception) -> PackingError | None:
    """The error of ours that made a task fail. Ray hands it on only as the text of a traceback."""
    found = re.findall(r"^hf_packing\.core\.errors\.(SetupError|DataError): (.*)", str(error), re.MULTILINE)
    if not found:
        return None
    kind, message = found[-1]
    return SetupError(message) if kind == "SetupError" else DataError(f"in one of Ray's blocks, {message}")


@dataclass
class _Task:
    """What a worker does with one window. Its result is one row: a file's name or "", a ledger, and the carry."""

    grouper: Grouper
    seed: int
    folder: Path
    carry_size: int

    def first_round(self, rows: pa.Table) -> pa.Table:
        source, ledger = Source(rows.to_batches()), Ledger()
        examples = find_all(source, None, self.grouper, ledger)
        # A block does not know where in the data it lies.
        ledger.dropped_rows = {reason: [] for reason in ledger.dropped}
        return self._run(source, examples, ledger, None)

    def later_round(self, results: pa.Table, emitted: int | None = None) -> pa.Table:
        """``emitted`` is given in the last round."""
        carried = one_batch(pa.concat_tables(map(from_bytes, results[_CARRY].to_pylist())))
        return self._run(Source([carried]), self.grouper.find_again(carried), Ledger(), emitted)

    def _run(self, source: Source, examples: Examples, ledger: Ledger, emitted: int | None) -> pa.Table:
        numbers = np.arange(source.first_rows[-1])
        window = Window(examples, numbers, self.seed, emitted, self.carry_size)
        ready, waiting = settle(self.grouper, window, Record({}, ledger))
        name = self._write(source, ready, ledger) if len(ready) else ""
        carry = pa.array([to_bytes(example_table(source, self.grouper.schema, waiting))], pa.large_binary())
        return pa.table({_FILE: [name], _LEDGER: [json.dumps(vars(ledger))], _CARRY: carry})

    def _write(self, source: Source, groups: Groups, ledger: Ledger) -> str:
        if not self.folder.is_dir():
            raise SetupError(f"a Ray worker cannot see {self.folder}: the output must be on a shared file system")
        name, schema = f"{uuid.uuid4().hex}.parquet", self.grouper.features.arrow_schema
        with pq.ParquetWriter(self.folder / name, schema) as writer:
            for start, stop in blocks(groups.sums(groups.examples.sizes), _ROW_GROUP_TOKENS):
                table = self.grouper.build(source, groups[start:stop]).cast(schema)
                ledger.merge(measure(one_batch(table), self.grouper.shares_prefixes))
                writer.write_table(table)
        return name


def _ledger_from_json(text: str) -> Ledger:
    fields = json.loads(text)
    lengths = Counter({int(length): count for length, count in fields.pop("lengths").items()})
    return Ledger(totals=Counter(fields.pop("totals")), lengths=lengths, **fields)
