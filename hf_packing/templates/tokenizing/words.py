"""Tokenizing a batch of texts by its distinct words, each only once.

A text is cut only where no token can span the cut, so the ids of its words, joined, are its own.
"""

from array import array
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from hf_packing.core.ragged import Ints, Numbers, offsets_of, ranges
from hf_packing.templates.tokenizing.byte_level import ByteLevel
from hf_packing.templates.tokenizing.fast_engine import PROVEN_PATTERNS

_SPACE, _DELETE = 0x20, 0x7F
_WORDS_REMEMBERED = 2**17
_LONGEST_REMEMBERED = 64
_ID_BYTES = 4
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
        self._known: dict[str, bytes] = {}

    def tokenize(self, data: bytes, edges: Ints) -> tuple[Numbers, Ints]:
        """``data`` is texts in UTF-8, with these ``edges``. Returns all their ids, and the texts' edges among those."""
        cuts = self._cuts(data, edges)
        words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data))
        coded = words.dictionary_encode()
        packed = self._packed_ids(coded.dictionary.to_pylist())
        counts = np.fromiter(map(len, packed), np.int64, len(packed)) // _ID_BYTES
        codes = coded.indices.to_numpy().astype(np.int64)
        lengths = counts.take(codes)
        ids = np.frombuffer(b"".join(packed), np.int32).take(ranges(offsets_of(counts).take(codes), lengths))
        return ids, offsets_of(lengths)[np.searchsorted(cuts, edges)]

    def _cuts(self, data: bytes, edges: Ints) -> Ints:
        text = np.frombuffer(data, np.uint8)
        is_cut = np.zeros(len(text) + 1, bool)
        if self.cuts_at_spaces:
            is_cut[1:-1] = (text[1:] == _SPACE) & (text[:-1] > _SPACE) & (text[:-1] < _DELETE)
        for first in {fence[0] for fence in self.fences}:
            is_cut[_starts_of(text, edges, [fence for fence in self.fences if fence[0] == first])] = True
        is_cut[edges] = True
        return np.flatnonzero(is_cut)

    def _packed_ids(self, words: list[str]) -> list[bytes]:
        """Each word's ids, as the bytes of 32-bit integers."""
        known = self._known
        if len(known) > _WORDS_REMEMBERED:
            known.clear()
        new = [word for word in words if word not in known]
        found = self._in_few_calls(new) or [array("i", ids).tobytes() for ids in self.ids_of(new)]
        known.update(zip(new, found, strict=True))
        packed = list(map(known.__getitem__, words))
        for word in new:
            if len(word) > _LONGEST_REMEMBERED:
                del known[word]
        return packed

    def _in_few_calls(self, words: list[str]) -> list[bytes] | None:
        """A call costs more than a word, so words go together, each closed by a fence. None unless all fences hold."""
        if not self.fences or len(words) <= _WORDS_IN_A_CALL:
            return None
        fence = self.fences[0].decode()
        groups = (words[start : start + _WORDS_IN_A_CALL] for start in range(0, len(words), _WORDS_IN_A_CALL))
        ids = np.fromiter(chain.from_iterable(self.ids_of([fence.join([*group, ""]) for group in groups])), np.int32)
        fence_ends = np.cumsum([len(word.encode()) + len(self.fences[0]) for word in words])
        ends = self.kind.token_ends(ids)
        if not len(ends) or ends[-1] != fence_ends[-1]:
            return None
        stops = ends.searchsorted(fence_ends)
        if (ends[stops] != fence_ends).any() or (ids[stops] != self.kind.backend.token_to_id(fence)).any():
            return None
        data, starts = ids.tobytes(), np.append(0, stops[:-1] + 1)
        return [data[a:b] for a, b in zip((starts * _ID_BYTES).tolist(), (stops * _ID_BYTES).tolist(), strict=True)]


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
