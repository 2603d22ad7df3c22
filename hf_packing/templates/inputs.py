"""From dicts or an Arrow table to the rows that a template encodes. Every column is read, guarded or listed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import RowError
from hf_packing.core.written import WrittenFloat, holds_json, python_values
from hf_packing.templates.guards import Guard, guard_for, leave_out
from hf_packing.templates.rows import InputRow, Row, Storage, plain

# A second template may be mapped over what a first one wrote.
_WRITTEN_BY_TEMPLATES = (
    c.INPUT_IDS,
    c.LABELS,
    c.LOSS_WEIGHTS,
    c.POSITION_IDS,
    c.SEQ_LENGTHS,
    c.BUNDLE_SIZES,
    c.IMAGES,
    c.IMAGE_TOKENS,
    *c.NOTES,
)


@dataclass(frozen=True)
class Selection:
    """What one template does with each of a dataset's columns."""

    #: The template's class, for messages.
    reader: str
    #: The columns that are read, by the template's names for them.
    read: dict[str, str]
    guarded: dict[str, Guard] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()
    #: Whether the user's own code reads the rows. It gets them decoded, as ``map`` would pass them.
    is_custom: bool = False

    @classmethod
    def of_all(cls, reader: str, names: Sequence[str]) -> "Selection":
        return cls(reader, {name: name for name in names if name != c.READ_ERROR}, is_custom=True)

    @classmethod
    def of(cls, reader: str, names: Sequence[str], read: dict[str, str], guards: Mapping[str, Guard]) -> "Selection":
        own = _WRITTEN_BY_TEMPLATES if c.INPUT_IDS in names else c.NOTES
        others = [name for name in names if name not in (*read.values(), *own)]
        found = {name: guard_for(name, guards) for name in others}
        guarded = {name: guard for name, guard in found.items() if guard is not None}
        return cls(reader, read, guarded, frozenset(others) - guarded.keys())

    @property
    def needed(self) -> list[str]:
        """The columns whose values are looked at."""
        return list(dict.fromkeys([*self.read.values(), *self.guarded]))


Select = Callable[[tuple[str, ...]], Selection]


def rows_from_dicts(dicts: Sequence[Row], select: Select, storage: Storage) -> list[InputRow]:
    """A key that only some rows have is None in the others."""
    names = tuple(dict.fromkeys(name for row in dicts for name in row))
    return rows_from_columns(names, len(dicts), lambda name: [plain(row.get(name)) for row in dicts], select, storage)


def rows_from_table(
    table: pa.Table, select: Select, features: Any = None, schema: pa.Schema | None = None, edited: Row | None = None
) -> list[InputRow]:
    """Values are taken from Arrow itself, since ``datasets`` changes JSON as it decodes it.

    Args:
        features: The ``datasets`` features, where they are known.
        schema: That of the whole dataset, if the table holds only the columns that are needed.
        edited: Whole columns that replace or add to the table's.
    """
    schema, edited = schema or table.schema, edited or {}
    names = tuple(dict.fromkeys([*schema.names, *edited]))

    def values(name: str) -> list[Any]:
        if name in edited:
            return [plain(value) for value in edited[name]]
        column, feature = table[name], features.get(name) if features else None
        if getattr(feature, "as_written", False):
            return [None if value is None else WrittenFloat(value) for value in column.to_pylist()]
        if name == c.READ_ERROR or not select(names).is_custom:
            return python_values(column, drop_nulls=True)
        if feature is None or (holds_json(column.type) and getattr(feature, "decode", True)):
            return python_values(column)
        return list(features.decode_column(column.to_pylist(), name))

    storage = Storage.JSON if any(map(holds_json, schema.types)) else Storage.ARROW
    return rows_from_columns(names, len(table), values, select, storage)


def rows_from_columns(
    names: tuple[str, ...], count: int, values: Callable[[str], list[Any]], select: Select, storage: Storage
) -> list[InputRow]:
    """``values`` gives a column by its name. It is called only for those that are needed."""
    errors = values(c.READ_ERROR) if c.READ_ERROR in names else [None] * count
    if not names:  # a stream without features may hold a literal {}
        errors = ["empty row"] * count
    selection = Selection("", {}) if all(errors) else select(names)
    columns = {name: values(name) for name in selection.needed}
    rows = []
    for index, error in enumerate(errors):
        read = {name: columns[column][index] for name, column in selection.read.items()}
        row = InputRow(read, selection.reader, storage)
        row.ignored.update(selection.ignored)
        try:
            if error:
                raise RowError(error)
            for column, guard in selection.guarded.items():
                leave_out(row, column, columns[column][index], guard, read.values())
        except RowError as failure:
            row.error = failure
        rows.append(row)
    return rows
