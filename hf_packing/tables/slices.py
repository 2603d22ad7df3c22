"""Joining many slices of a few arrays in one call of Arrow, which releases the GIL."""

import numpy as np
import pyarrow as pa

from hf_packing.core.ragged import Ints, Numbers

# Arrow's binary views: a slice of up to 12 bytes is held in the view itself, and a longer one by 32-bit numbers.
_VIEW_BYTES, _INLINE_BYTES, _MAX_BYTES = 16, 12, 2**31 - 1
# With fewer slices for each array, wrapping the arrays for Arrow costs more than it saves.
_FEWEST_SLICES_PER_ARRAY = 4


def join_slices(arrays: list[Numbers], owners: Ints, starts: Ints, lengths: Ints, dtype: type) -> Numbers:
    """``arrays[owner][start:start + length]`` for one or more slices, as one writable array."""
    used, places = np.unique(owners, return_inverse=True)
    sources = [arrays[owner] for owner in used.tolist()]
    is_plain = all(each.dtype == sources[0].dtype and each.nbytes <= _MAX_BYTES for each in sources)
    if is_plain and len(owners) >= _FEWEST_SLICES_PER_ARRAY * len(sources) and lengths.any():
        return _through_views(sources, places, starts, lengths).astype(dtype, copy=False)
    spans = zip(owners.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.concatenate([arrays[owner][start:stop] for owner, start, stop in spans], dtype=dtype, casting="unsafe")


def _through_views(arrays: list[Numbers], owners: Ints, starts: Ints, lengths: Ints) -> Numbers:
    dtype = arrays[0].dtype
    sizes = lengths * dtype.itemsize
    # The second field is a prefix that serves comparisons. A cast does not read it.
    views = np.column_stack([sizes, np.zeros_like(sizes), owners, starts * dtype.itemsize]).astype(np.int32)
    inline = views.view(np.uint8)[:, _VIEW_BYTES - _INLINE_BYTES :]
    for index in np.flatnonzero(sizes <= _INLINE_BYTES).tolist():
        short = arrays[owners[index]][starts[index] : starts[index] + lengths[index]]
        inline[index, : short.nbytes] = short.view(np.uint8)
    buffers = [None, pa.py_buffer(views), *map(pa.py_buffer, arrays)]
    joined = pa.Array.from_buffers(pa.binary_view(), len(views), buffers).cast(pa.large_binary())
    return np.require(np.frombuffer(joined.buffers()[2], dtype, int(lengths.sum())), requirements="W")
