"""A row as a template gets it, and its values as text."""

import json
import math
import reprlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from enum import Enum, auto
from typing import Any

from hf_packing.core.errors import RowError, SetupError
from hf_packing.core.types import Json
from hf_packing.core.written import WRITTEN
from hf_packing.templates.encoding import Encoding

Row = Mapping[str, Any]

USE_LOAD_ROWS = "read the original file with hp.load_rows"
# `datasets` writes the numbers of a file that has a Json column with this many decimals.
_LOADER_DECIMALS = 10
_PREVIEW = reprlib.Repr()
_PREVIEW.maxstring, _PREVIEW.maxlist, _PREVIEW.maxlevel = 60, 4, 4


class Storage(Enum):
    """Where a value has been, which decides what may have happened to it."""

    #: As ``load_rows`` read it.
    FILE = auto()
    #: Handed straight to ``Template.encode``.
    MEMORY = auto()
    #: In plain Arrow types, which turn 4 beside 2.5 into 4.0.
    ARROW = auto()
    #: In or beside a ``Json`` column, which rounds numbers and parses texts that look like JSON.
    JSON = auto()
    #: A stream hands over plain dicts, so it may have been in any of these.
    UNKNOWN = auto()

    def of(self, value: Json) -> "Storage":
        """The storage of one of the row's values."""
        return Storage.FILE if isinstance(value, WRITTEN) else self


class InputRow(dict[str, Any]):
    """The columns that a template reads, under the template's names for them, and the account of the others.

    Looking up a missing column is a set-up mistake, unlike a ``KeyError`` from anywhere else.
    """

    def __init__(self, values: Any, reader: str, storage: Storage) -> None:
        super().__init__(values)
        self.reader = reader
        self.storage = storage
        #: Why the row fails before it is encoded.
        self.error: RowError | None = None
        #: Set if the row was encoded together with others, straight from its table. It then holds no values.
        self.encoding: Encoding | None = None
        #: The columns and keys that do not reach the ids, for the report.
        self.ignored: set[str] = set()
        #: Whatever else the report counts, by the name of its field.
        self.counts: dict[str, int] = {}

    def __missing__(self, name: str) -> Json:
        raise SetupError(f"{self.reader} needs the column {name!r}, but the columns are {list(self)}")

    def count(self, name: str, number: int) -> None:
        if number:
            self.counts[name] = self.counts.get(name, 0) + number


def plain(value: Json) -> Json:
    """Undo the NumPy and torch formats."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):  # how pandas spells a missing text
        return None
    if isinstance(value, WRITTEN):
        return value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [plain(item) for item in value]
    return value


def is_filled(value: Json) -> bool:
    """False for what stands in for no value: None, NaN, blank text, and empty lists and objects."""
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, float):
        return not math.isnan(value)
    return value is not None and not (isinstance(value, list | dict) and not value)


def text_of(row: InputRow, name: str) -> str:
    value = row[name]
    return value if isinstance(value, str) else as_text(plain(value), name, row.storage)


def filled_text(row: InputRow, name: str) -> str:
    text = text_of(row, name)
    if not text or text.isspace():
        raise RowError(f"empty {name}")
    return text


def as_text(value: Json, name: str, storage: Storage) -> str:
    """A single value as JSON spells it. Raises ``RowError`` where its spelling is lost."""
    if value is None:
        raise RowError(f"missing {name}")
    if isinstance(value, list | dict | bytes):
        raise RowError(f"{name} is not text", f"it is {type(value).__name__}")
    if isinstance(value, float) and storage.of(value) not in (Storage.FILE, Storage.MEMORY) and value.is_integer():
        raise RowError(f"{name} was loaded as a float and may have gained '.0': cast it to text, or {USE_LOAD_ROWS}")
    check_unchanged(value, name, storage)
    return json.dumps(value) if isinstance(value, bool) else str(value)


def check_unchanged(value: Json, name: str, storage: Storage) -> None:
    """Fail the row if anything in this value shows the marks of ``datasets``' JSON loader."""
    storage = storage.of(value)
    if storage is Storage.FILE:
        return
    for leaf in leaves(value):
        if isinstance(leaf, datetime):
            raise RowError(f"{name} was loaded as a timestamp, not as text: {USE_LOAD_ROWS}")
        if type(leaf) is float and _was_rounded(leaf, storage):
            raise RowError(f"a number in {name} may have been rounded as it was loaded: {USE_LOAD_ROWS}", repr(leaf))


def _was_rounded(number: float, storage: Storage) -> bool:
    if storage not in (Storage.JSON, Storage.UNKNOWN) or not math.isfinite(number):
        return False
    # The loader's parser misses by a bit or two, which turns 0.3 into 0.30000000000000004.
    if 0 < abs(number - float(f"{number:.10g}")) <= 2 * math.ulp(number):
        return True
    uses_every_decimal = round(number, _LOADER_DECIMALS) == number != round(number, _LOADER_DECIMALS - 1)
    # 1e-12 becomes 0.0, but a zero is too common to suspect where the loader is not known to have been.
    return uses_every_decimal or (number == 0 and storage is Storage.JSON)


def leaves(value: Json) -> Iterator[Json]:
    """The single values in nested lists and objects."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def describe(row: Row, number: int | None) -> str:
    return f"{'the row' if number is None else f'row {number}'} {_PREVIEW.repr(dict(row))}"
