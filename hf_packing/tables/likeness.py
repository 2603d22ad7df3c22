"""What examples have in common: the tokens that they begin with, and the group that they are of."""

import hashlib
from itertools import pairwise

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.core.ragged import Ints, Numbers
from hf_packing.planning.prefixes import distinct_tokens
from hf_packing.tables.examples import Examples
from hf_packing.tables.lists import Lists, column_or_nulls

#: Facts of examples: an array of each one's ids, and a number for its group.
IDS, GROUP = "the example's ids", "the example's group"


def ids_of(examples: Examples, batch: pa.RecordBatch) -> Numbers:
    """An array of arrays. They are views of the batch's own memory if its ids have 32 bits."""
    lists = Lists.of(column_or_nulls(batch, c.INPUT_IDS))
    return slices_of(lists.numbers(), lists.starts[examples.rows] + examples.starts, examples.lengths)


def slices_of(ids: Numbers, starts: Ints, lengths: Ints) -> Numbers:
    narrow, spans = ids.astype(np.int32, copy=False), zip(starts.tolist(), lengths.tolist(), strict=True)
    return np.fromiter((narrow[start : start + length] for start, length in spans), object, len(starts))


def distinct_in(ids: Numbers, offsets: Ints) -> Ints:
    """The distinct tokens of each run of examples, such as a bundle or a pack."""
    return np.array([distinct_tokens(list(ids[start:stop])) for start, stop in pairwise(offsets.tolist())], np.int64)


def groups_of(examples: Examples, batch: pa.RecordBatch, column: str, numbers: Ints | None = None) -> Ints:
    """The same number for the same value, in any batch and any process. ``numbers`` are the rows', for a message."""
    values = column_or_nulls(batch, column).take(examples.rows).to_pylist()
    if None in values and numbers is not None:
        raise DataError(f"row {numbers[examples.rows[values.index(None)]]}: it has no value in group_by={column!r}")
    digests = b"".join(hashlib.blake2b(repr(value).encode(), digest_size=8).digest() for value in values)
    return np.frombuffer(digests, np.int64)
