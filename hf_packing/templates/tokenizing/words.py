"""Tokenizing a batch of texts by its distinct words, each only once.

A text is cut only where no token can span the cut, so the ids of its words, joined, are its own.
"""

from collections.abc import Callable, Sequence
from itertools import count, repeat

import numpy as np
import pyarrow as pa

from hf_packing.core.ragged import Ints, Numbers, offsets_of, ranges
from hf_packing.templates.tokenizing.byte_level import ByteLevel
from hf_packing.templates.tokenizing.fast_engine import PROVEN_PATTERNS

_SPACE, _DELETE = 0x20, 0x7F
# What is remembered from batch to batch is forgotten when it passes either limit.
_MOST_WORDS, _MOST_IDS = 2**17, 2**21
_WORDS_IN_A_CALL = 256


class Words:
    """For one byte-level tokenizer. ``ids_of`` tokenizes texts whole."""

    def __init__(self, kind: ByteLevel, ids_of: Callable[[list[str]], list[list[int]]]) -> None:
        self.kind = kind
        self.ids_of = ids_of
        added = [token.content for token in kind.backend.get_added_tokens_decoder().values()]
        # In these patterns, a space after a visible character always begins a piece. An added token might hold one.
        self.cuts_at_spaces = kind.pattern in PROVEN_PATTERNS and not any(" " in token.lstrip() for token in added)
        # An added token is matched before any pattern, unless another one begins earlier and overlaps it.
        inner = {char for token in added for char in token[1:]}
        fences = [token for token in added if token[0] in "<[" and token[0] not in inner]
        self.fences = [] if kind.backend.encode_special_tokens else [token.encode() for token in fences]
        self._forget()

    def _forget(self) -> None:
        #: The ids of the word numbered ``n`` are ``_ids[_offsets[n]:_offsets[n + 1]]``.
        self._numbers: dict[bytes, int] = {}
        self._ids: Numbers = np.zeros(0, np.int32)
        self._offsets = np.zeros(1, np.int64)

    def tokenize(self, data: bytes, edges: Ints) -> tuple[Numbers, Ints]:
        """``data`` is texts in UTF-8, with these ``edges``. Returns all their ids, and the texts' edges among those."""
        cuts = self._cuts(data, edges)
        buffers = [None, pa.py_buffer(cuts), pa.py_buffer(data)]
        coded = pa.Array.from_buffers(pa.large_binary(), len(cuts) - 1, buffers).dictionary_encode()
        numbers = self._numbers_of(coded.dictionary).take(coded.indices.to_numpy())
        starts = self._offsets.take(numbers)
        lengths = self._offsets.take(numbers + 1) - starts
        return self._ids.take(ranges(starts, lengths)), offsets_of(lengths)[np.searchsorted(cuts, edges)]

    def _cuts(self, data: bytes, edges: Ints) -> Ints:
        text = np.frombuffer(data, np.uint8)
        is_cut = np.zeros(len(text) + 1, bool)
        if self.cuts_at_spaces:
            is_cut[1:-1] = (text[1:] == _SPACE) & (text[:-1] > _SPACE) & (text[:-1] < _DELETE)
        for first in {fence[0] for fence in self.fences}:
            is_cut[_starts_of(text, edges, [fence for fence in self.fences if fence[0] == first])] = True
        is_cut[edges] = True
        return np.flatnonzero(is_cut)

    def _numbers_of(self, distinct: pa.Array) -> Ints:
        """Each word's number. Those that are new are tokenized."""
        if len(self._numbers) > _MOST_WORDS or len(self._ids) > _MOST_IDS:
            self._forget()
        words, first_new = distinct.to_numpy(zero_copy_only=False), len(self._numbers)
        numbers = np.fromiter(map(self._numbers.get, words, repeat(-1)), np.int64, len(words))
        is_new = numbers < 0
        new = words[is_new].tolist()
        ids, offsets = self._in_few_calls(new) or _flat(self.ids_of([word.decode() for word in new]))
        self._offsets = np.append(self._offsets, len(self._ids) + offsets[1:])
        self._ids = np.append(self._ids, ids)
        self._numbers.update(zip(new, count(first_new)))
        numbers[is_new] = np.arange(first_new, first_new + len(new))
        return numbers

    def _in_few_calls(self, words: list[bytes]) -> tuple[Numbers, Ints] | None:
        """A call costs more than a word, so words go together, each closed by a fence. None unless all fences hold."""
        if not self.fences or len(words) <= _WORDS_IN_A_CALL:
            return None
        fence = min(self.fences, key=len)
        groups = (words[start : start + _WORDS_IN_A_CALL] for start in range(0, len(words), _WORDS_IN_A_CALL))
        ids, _ = _flat(self.ids_of([fence.join([*group, b""]).decode() for group in groups]))
        fence_ends = np.cumsum(np.fromiter(map(len, words), np.int64, len(words)) + len(fence))
        ends = self.kind.token_ends(ids)
        if not len(ends) or ends[-1] != fence_ends[-1]:
            return None
        places = ends.searchsorted(fence_ends)
        if (ends[places] != fence_ends).any() or (ids[places] != self.kind.backend.token_to_id(fence.decode())).any():
            return None
        return np.delete(ids, places), np.append(0, places - np.arange(len(places)))


def _flat(rows: list[list[int]]) -> tuple[Numbers, Ints]:
    lists = pa.array(rows, pa.large_list(pa.int32()))
    return lists.values.to_numpy(), lists.offsets.to_numpy()


def _starts_of(text: Numbers, edges: Ints, tokens: Sequence[bytes]) -> Ints:
    """Where one of these tokens stands within one text. They all begin with the same byte."""
    places = np.flatnonzero(text == tokens[0][0])
    room = edges[np.searchsorted(edges, places, "right")] - places
    found = [places[:0]]
    for length in sorted(set(map(len, tokens))):
        fitting = places[room >= length]
        if len(fitting):
            windows = np.lib.stride_tricks.sliding_window_view(text, length)[fitting].view(f"S{length}")[:, 0]
            found.append(fitting[np.isin(windows, [token for token in tokens if len(token) == length])])
    return np.concatenate(found)
