"""Keeping ranks in step: what they tell each other, and what one gets when it has run out of data."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import distributed

from hf_packing.core.errors import SetupError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    """The ranks that get different data. With tensor parallelism, each is ``together`` neighbouring processes."""

    process: int = 0
    processes: int = 1
    together: int = 1
    #: By default, all processes.
    group: "distributed.ProcessGroup | None" = None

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
        distributed.all_gather_object(values, value, self.group)
        return values[self._lane :: self.together]

    def check_same_data(self, identity: object) -> None:
        if any(other != identity for other in self.gather(identity)):
            raise SetupError(
                "the ranks were given different data, so some examples would be lost and others repeated: give every "
                "rank the whole dataset, and every shuffle a seed. The prepared trainer shares the data out itself"
            )

    def poll(self, number: int) -> list[int]:
        """``gather`` for a small number, in one exchange."""
        numbers = torch.zeros(self.processes, dtype=torch.int32, device=device_of(self.group))
        numbers[self.process] = number
        distributed.all_reduce(numbers, group=self.group)
        return list(numbers[self._lane :: self.together].tolist())

    def join(self, gather: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
        """The rows of all ranks, which have different numbers of them. ``gather`` needs as many on each process."""
        rows = torch.atleast_1d(rows)
        if self.processes == 1:
            return rows
        counts = self.poll(len(rows))
        padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        of_ranks = gather(padded).unflatten(0, (self.processes, max(counts)))
        return torch.cat([each[:count] for each, count in zip(of_ranks[:: self.together], counts, strict=True)])

    def exchange(self, parcels: Sequence[_T]) -> list[_T]:
        """Send each rank its parcel, and return what each rank has sent to this one. All must call it."""
        if self.count == 1:
            return list(parcels)
        outgoing, device = [b""] * self.processes, device_of(self.group)
        outgoing[self._lane :: self.together] = map(pickle.dumps, parcels)
        sizes = torch.tensor(list(map(len, outgoing)), device=device)
        incoming = torch.empty_like(sizes)
        distributed.all_to_all_single(incoming, sizes, group=self.group)
        sent, counts = torch.frombuffer(bytearray().join(outgoing), dtype=torch.uint8).to(device), incoming.tolist()
        received = sent.new_empty(sum(counts))
        distributed.all_to_all_single(received, sent, counts, list(map(len, outgoing)), self.group)
        return [pickle.loads(part.numpy()) for part in received.cpu().split(counts)[self._lane :: self.together]]

    def send(self, batch: object, rank: int) -> None:
        distributed.send_object_list([batch], rank * self.together + self._lane, device=device_of(None))

    def receive(self, rank: int) -> Any:
        holder: list[Any] = [None]
        distributed.recv_object_list(holder, rank * self.together + self._lane, device=device_of(None))
        return holder[0]

    @property
    def _lane(self) -> int:
        return self.process % self.together


def rebalance_batches(own: Iterator[_T], ranks: Ranks) -> Iterator[tuple[_T, bool]]:
    """Yield equally many batches on each rank. Every rank must call it.

    With each comes whether it is idle: a copy of another rank's, for a rank that has none in the last step.
    """
    if ranks.count == 1:
        yield from ((batch, False) for batch in own)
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
            yield ranks.receive(first), True
            continue
        for rank in needy if ranks.rank == first else ():
            ranks.send(mine, rank)
        yield mine, False


def device_of(group: "distributed.ProcessGroup | None") -> torch.device:
    """Where the group's backend wants its tensors: the CPU if it can, or else this rank's accelerator."""
    kinds = [pair.split(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    bound = (group or distributed.group.WORLD).bound_device_id
    return bound or torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())
