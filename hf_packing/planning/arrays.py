"""Checking lengths, and sorts and shuffles that repeat on any machine."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_packing.core.errors import SetupError
from hf_packing.core.ragged import Ints, offsets_of, ranges

Seed = int | Sequence[int]
_SHORT_RUN = 200
_KEYS_AT_A_TIME = 2**16


def as_lengths(lengths: ArrayLike, name: str = "lengths") -> Ints:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise SetupError(f"{name} must be a flat sequence of whole numbers, got {array.dtype} of shape {array.shape}")
    array = array.astype(np.int64, copy=False)
    if array.size and array.min() < 1:
        index = int(np.argmax(array < 1))
        raise SetupError(f"{name} must be positive, but entry {index} is {array[index]}; leave out empty rows first")
    return array


def sorted_within(values: Ints, counts: Ints) -> Ints:
    """Sort each of the consecutive groups of some row numbers."""
    bits = np.uint64(int(values.max()).bit_length())
    words = np.repeat(np.arange(len(counts), dtype=np.uint64) << bits, counts)
    words |= values.view(np.uint64)
    words.sort(kind="stable")  # quick on what is nearly in order
    words &= (np.uint64(1) << bits) - np.uint64(1)
    return words.view(np.int64)


class Shuffler:
    """Seeded randomness through ``RandomState``, whose output NumPy keeps fixed, unlike ``Generator``'s."""

    def __init__(self, seed: Seed) -> None:
        self._random = np.random.RandomState(np.random.PCG64(np.random.SeedSequence(seed)))

    def uniform(self, count: int) -> NDArray[np.float64]:
        return self._random.random_sample(count)

    def permutation(self, count: int) -> Ints:
        return self._random.permutation(count).astype(np.int64, copy=False)

    def shuffle(self, values: Ints) -> Ints:
        """In place."""
        self._random.shuffle(values)
        return values

    def argsort(self, keys: Ints) -> Ints:
        """Order by small non-negative ``keys``, with ties in random order."""
        counts = np.bincount(keys)
        if len(keys) < _SHORT_RUN * np.count_nonzero(counts):
            mixed = self.permutation(len(keys))
            return mixed[stable_order(keys[mixed], len(counts))]
        # Shuffling each run by itself stays within the processor's cache.
        order = _order_in_parts(keys, counts)
        for run in np.split(order, np.cumsum(counts[counts > 0])[:-1]):
            self._random.shuffle(run)
        return order


def _order_in_parts(keys: Ints, counts: Ints) -> Ints:
    """``stable_order``, given each key's count. Parts are sorted within the processor's cache, and then merged."""
    step = max(_KEYS_AT_A_TIME, 16 * len(counts))
    order, free = np.empty(len(keys), np.int64), offsets_of(counts)[:-1]
    for start in range(0, len(keys), step):
        part = keys[start : start + step]
        sizes = np.bincount(part, minlength=len(counts))
        order[ranges(free, sizes)] = stable_order(part, len(counts)) + start
        free += sizes
    return order


def stable_order(keys: Ints, bound: int) -> Ints:
    """Order by non-negative keys below ``bound``. NumPy sorts 16-bit keys by radix, in linear time."""
    order = np.argsort(keys.astype(np.uint16), kind="stable").astype(np.int64, copy=False)
    return order if bound <= 2**16 else order[stable_order(keys[order] >> 16, (bound >> 16) + 1)]
