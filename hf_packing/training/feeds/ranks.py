"""What the ranks tell each other, and how those with batches to spare feed those that have none."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import distributed

from hf_packing.training.even_steps import device_of
from hf_packing.training.feeds.batches import Loaded

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    """The ranks that get different data. With tensor parallelism, each is ``together`` neighbouring processes."""

    process: int = 0
    processes: int = 1
    together: int = 1

    @property
    def rank(self) -> int:
        return self.process // self.together

    @property
    def count(self) -> int:
        return self.processes // self.together

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value. All must call it."""
        if self.processes == 1:
            return [value]
        values = [value] * self.processes
        distributed.all_gather_object(values, value)
        return values[self._lane :: self.together]

    def poll(self, number: int) -> list[int]:
        """``gather`` for a small number, in one exchange."""
        numbers = torch.zeros(self.processes, dtype=torch.int32, device=device_of(None))
        numbers[self.process] = number
        distributed.all_reduce(numbers)
        return list(numbers[self._lane :: self.together].tolist())

    def send(self, loaded: Loaded, rank: int) -> None:
        distributed.send_object_list([loaded], rank * self.together + self._lane, device=device_of(None))

    def receive(self, rank: int) -> Loaded:
        holder: list[Any] = [None]
        distributed.recv_object_list(holder, rank * self.together + self._lane, device=device_of(None))
        loaded: Loaded = holder[0]
        return loaded

    @property
    def _lane(self) -> int:
        return self.process % self.together


def evenly_shared(own: Iterator[Loaded], ranks: Ranks) -> Iterator[Loaded]:
    """The batches of all ranks, as many on each. Only in the very last step may a rank be idle."""
    if ranks.count == 1:
        yield from own
        return
    while True:
        mine = next(own, None)
        has_one = ranks.poll(mine is not None)
        donors = [rank for rank in range(ranks.count) if has_one[rank]]
        needy = [rank for rank in range(ranks.count) if not has_one[rank]]
        if not donors:
            return
        first = donors[0]
        while donors and needy:
            takers = {donor: needy[number :: len(donors)] for number, donor in enumerate(donors)}
            spares = list(islice(own, len(takers.get(ranks.rank, ()))))
            counts = ranks.poll(len(spares))
            for spare, taker in zip(spares, takers.get(ranks.rank, ()), strict=False):
                ranks.send(spare, taker)
            fed_by = {taker: donor for donor in donors for taker in takers[donor][: counts[donor]]}
            if ranks.rank in fed_by:
                mine = ranks.receive(fed_by[ranks.rank])
            donors = [donor for donor in donors if counts[donor] == len(takers[donor])]
            needy = [rank for rank in needy if rank not in fed_by]
        if mine is None:
            mine = ranks.receive(first).idle()
        elif ranks.rank == first:
            for rank in needy:
                ranks.send(mine, rank)
        yield mine
