"""A chunk of raw rows to a table of encoded ones, by a template or by a plain function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError, RowError, SetupError
from hf_packing.core.types import JsonObject
from hf_packing.executors.grouper import IMAGES_FEATURE
from hf_packing.executors.stream.convert import Chunk, as_batch
from hf_packing.tables.lists import is_list
from hf_packing.templates.base import Template
from hf_packing.templates.inputs import Selection, rows_from_dicts, rows_from_table
from hf_packing.templates.rows import InputRow, Row, Storage, plain

RowFunction = Callable[[JsonObject], Mapping[str, Any] | None]


class Encoder:
    """A template or a function, with the columns to keep. Picklable, since it runs in worker processes."""

    def __init__(self, coder: "Template | FunctionCoder", source: Features | None, kept: Features) -> None:
        self.coder = coder
        self.source = source
        self.kept = kept
        self.source_schema = None if source is None else source.arrow_schema
        self.features = Features.from_arrow_schema(
            coder._output.schema if isinstance(coder, Template) else coder.schema
        )
        if c.IMAGES in self.features:
            self.features[c.IMAGES] = IMAGES_FEATURE
        clash = kept.keys() & self.features.keys()
        if clash:
            raise SetupError(f"keep_columns names {sorted(clash)}, which the template writes")
        self.features.update(kept)

    def for_source(self, source: Features) -> "Encoder":
        return Encoder(self.coder, source, self.kept)

    def columns(self, names: Sequence[str]) -> list[str]:
        """Those whose values are needed. Raises ``SetupError`` if one is missing."""
        errors = [c.READ_ERROR] if c.READ_ERROR in names else []
        return list(dict.fromkeys([*self.coder._select(tuple(names)).needed, *errors, *self.kept]))

    def __call__(self, chunk: Chunk, first_row: int) -> pa.Table:
        if isinstance(chunk, pa.Table):
            features = self.source or Features.from_arrow_schema(chunk.schema)
            rows = self.coder._rows_of(chunk, features, self.source_schema)
        else:
            rows = rows_from_dicts(chunk, self.coder._select, Storage.UNKNOWN)
        for row in rows if self.kept else ():
            row.ignored.difference_update(self.kept)
        table = self.coder._encode_table(rows, range(first_row, first_row + len(chunk)))
        kept = as_batch(chunk, self.kept, self.kept)
        for name in self.kept:
            table = table.append_column(name, kept[name] if name in kept.schema.names else pa.nulls(len(table)))
        return table


class FunctionCoder:
    """A function from row to dict. ``{}``, None or ``RowError`` drops the row; any other exception is raised."""

    def __init__(self, function: RowFunction, first_rows: Iterable[JsonObject]) -> None:
        self.function = function
        first: JsonObject = next((output for output, _ in map(self._run, first_rows) if output), {c.INPUT_IDS: []})
        types = {name: pa.array([value]).type for name, value in first.items()}
        for name, kind in types.items():
            if name in c.ALWAYS_PER_TOKEN and is_list(kind) and not pa.types.is_floating(kind.value_type):
                types[name] = pa.list_(pa.bool_() if kind.value_type == pa.bool_() else pa.int32())
        self.schema = pa.schema(types | {c.DROP_REASON: pa.string()})

    def _select(self, names: Sequence[str]) -> Selection:
        return Selection.of_all("the function", names)

    def _rows_of(self, table: pa.Table, features: Features, schema: pa.Schema | None) -> list[InputRow]:
        return rows_from_table(table, self._select, features, schema)

    def _run(self, row: Row) -> tuple[JsonObject, str]:
        error = row.error.reason if isinstance(row, InputRow) and row.error else row.get(c.READ_ERROR)
        if error:
            return {}, error
        try:
            output = self.function(dict(row))
        except RowError as error:
            return {}, error.reason
        if output is not None and not isinstance(output, Mapping):
            raise SetupError(f"the function must return a dict with input_ids, got {type(output).__name__}")
        if output and c.INPUT_IDS not in output:
            raise SetupError(f"the function must return input_ids, but returned {list(output)}")
        if not output or output[c.INPUT_IDS] is None or not np.size(output[c.INPUT_IDS]):
            return {}, (output or {}).get(c.DROP_REASON) or c.EMPTY
        return {name: plain(value) for name, value in output.items() if name != c.DROP_REASON}, ""

    def _encode_table(self, rows: Sequence[InputRow], numbers: Sequence[int]) -> pa.Table:
        outputs, reasons = zip(*map(self._run, rows), strict=True)
        for number, output in zip(numbers, outputs, strict=True):
            if output and output.keys() != set(self.schema.names[:-1]):
                raise DataError(
                    f"row {number}: the function returned {list(output)}, but {self.schema.names[:-1]} at first"
                )
        columns = []
        for field in list(self.schema)[:-1]:
            values = [output.get(field.name, [] if is_list(field.type) else None) for output in outputs]
            try:
                columns.append(pa.array(values).cast(field.type))
            except (pa.ArrowException, OverflowError) as error:
                raise DataError(
                    f"the function's {field.name!r} does not fit its first type, {field.type}: {error}"
                ) from error
        return pa.table([*columns, pa.array(reasons)], schema=self.schema)
