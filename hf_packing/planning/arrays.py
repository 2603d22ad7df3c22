"""Small NumPy idioms for ragged data and for shuffles that repeat on any machine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_packing.errors import SetupError

Ints = NDArray[np.int64]
Seed = int | Sequence[int]


def as_lengths(lengths: ArrayLike, name: str = "lengths") -> Ints:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise SetupError(f"{name} must be a flat sequence of whole numbers, got {array.dtype} of shape {array.shape}")
    array = array.astype(np.int64, copy=False)
    if array.size and array.min() < 1:
        index = int(np.argmax(array < 1))
        raise SetupError(f"{name} must be positive, but entry {index} is {array[index]}; leave out empty rows first")
    return array


def offsets_of(sizes: NDArray[Any]) -> Ints:
    """``[2, 3]`` gives ``[0, 2, 5]``."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def ranges(starts: Ints | int, sizes: Ints) -> Ints:
    """The concatenation of ``range(start, start + size)`` for each pair."""
    offsets = offsets_of(sizes)
    result = np.repeat(starts - offsets[:-1], sizes)
    result += np.arange(offsets[-1])
    return result


def group_sums(values: NDArray[Any], offsets: Ints) -> Ints:
    return np.diff(offsets_of(values)[offsets])


def blocks(sizes: NDArray[Any], budget: int) -> list[tuple[int, int]]:
    """Cut a sequence into runs whose sizes sum to at most ``budget``; a larger item stands alone."""
    offsets = offsets_of(sizes)
    runs, start = [], 0
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + budget, "right")) - 1)
        runs.append((start, stop))
        start = stop
    return runs


def index_bits(count: int) -> int:
    return max(1, (count - 1).bit_length())


class Shuffler:
    """Seeded randomness from PCG64's raw bits, which NumPy keeps stable, unlike ``Generator``'s methods."""

    def __init__(self, seed: Seed) -> None:
        self._source = np.random.PCG64(np.random.SeedSequence(seed))

    def uniform(self, count: int) -> NDArray[np.float64]:
        return (self._source.random_raw(count) >> np.uint64(11)) / 2.0**53

    def permutation(self, count: int) -> Ints:
        return self._sort_indices(self._source.random_raw(count))

    def argsort(self, keys: Ints) -> Ints:
        """Order by small non-negative ``keys``, with ties in random order."""
        key_bits = max(1, int(keys.max(initial=0)).bit_length())
        words = self._source.random_raw(len(keys))
        words >>= np.uint64(key_bits)
        words |= keys.view(np.uint64) << np.uint64(64 - key_bits)
        return self._sort_indices(words)

    @staticmethod
    def _sort_indices(words: NDArray[np.uint64]) -> Ints:
        # With the index in the low bits, words are unique, and a plain sort beats argsort several times over.
        mask = np.uint64((1 << index_bits(len(words))) - 1)
        words &= ~mask
        words |= np.arange(len(words), dtype=np.uint64)
        words.sort()
        words &= mask
        return words.view(np.int64)
