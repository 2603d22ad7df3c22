"""``Spans``: which keys each run of queries may see. The host plans it once for a call, and all layers use it."""

from functools import cached_property

import torch

from hf_packing.core.ragged import Ints, offsets_of, ranges
from hf_packing.training.batches.layout import FLASH_ARGUMENTS, Batch, Layout
from hf_packing.training.batches.transfers import Indices


class Spans:
    """A span's queries lie side by side in the batch, and are the last of its keys.

    In a pack, a span is an example, and has no other keys. In a tree, it is a branch, and its keys are the whole
    path to it. ``key_tokens`` then says where each place of ``keys`` is in the batch.
    """

    def __init__(self, queries: Layout, keys: Layout | None = None, key_tokens: Ints | None = None) -> None:
        self.queries = queries
        self.keys = keys or queries
        self.key_tokens = key_tokens
        self._flat: dict[torch.device, tuple[Batch, torch.Tensor | None]] = {}

    @cached_property
    def longest(self) -> int:
        return int(self.keys.lengths.max())

    @cached_property
    def shared(self) -> Ints:
        """For each span, its keys before its first query."""
        return self.keys.lengths - self.queries.lengths

    def query_places(self) -> Ints:
        """Where each query is among the keys."""
        return ranges(self.keys.starts + self.shared, self.queries.lengths)

    def for_one_call(self, device: torch.device) -> tuple[Batch, torch.Tensor | None]:
        """The ``FLASH_ARGUMENTS`` of a kernel that takes all spans at once, and ``key_tokens``."""
        if device not in self._flat:
            lengths = [side.lengths_with_padding() for side in (self.queries, self.keys)]
            tokens = [] if self.key_tokens is None else [self.key_tokens]
            of_queries, of_keys, *gathered = Indices(*map(offsets_of, lengths), *tokens).on(device)
            values = (of_queries.int(), of_keys.int(), *(int(each.max()) for each in lengths))
            self._flat[device] = dict(zip(FLASH_ARGUMENTS, values, strict=True)), next(iter(gathered), None)
        return self._flat[device]
