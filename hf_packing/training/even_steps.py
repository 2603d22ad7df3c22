"""Keeping the ranks of a stream in step until the last one ends."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import distributed

from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.training.isolation.tensors import NoLabels

Batch = Mapping[str, Any]


def even_steps(loader: Iterable[Batch], *, group: "distributed.ProcessGroup | None" = None) -> Iterable[Batch]:
    """The loader's batches, then idle ones for as long as any rank still has data.

    An idle batch repeats the last one with every label -100. Its loss and gradients are zero, not NaN.
    Every rank of ``group`` must iterate it. Without a process group, it changes nothing.
    """
    return _EvenSteps(loader, group)


class _EvenSteps:
    """An iterable, so that it can be gone through once for each epoch."""

    def __init__(self, loader: Iterable[Batch], group: "distributed.ProcessGroup | None") -> None:
        self.loader = loader
        self.group = group

    def __iter__(self) -> Iterator[Batch]:
        if not (distributed.is_available() and distributed.is_initialized()):
            yield from self.loader
            return
        batches, last = iter(self.loader), None
        while True:
            batch = next(batches, None)
            if batch is not None and (not isinstance(batch, Mapping) or not torch.is_tensor(batch.get(c.LABELS))):
                raise SetupError(
                    "even_steps needs batches that are dicts with a `labels` tensor, as the collators give"
                )
            has_batch = self._poll(batch is not None)
            if not any(has_batch):
                return
            if last is None and not all(has_batch):
                last = self._borrow(batch, has_batch.index(True))
            last = last if batch is None else dict(batch)  # a copy, since the caller may pop from the batch
            yield _idle(last) if batch is None else batch

    def _poll(self, mine: bool) -> list[bool]:
        device = device_of(self.group)
        flags = torch.zeros(distributed.get_world_size(self.group), dtype=torch.int32, device=device)
        flags[distributed.get_rank(self.group)] = mine
        distributed.all_reduce(flags, group=self.group)
        return [bool(flag) for flag in flags.tolist()]

    def _borrow(self, batch: Batch | None, owner: int) -> Any:
        """A rank with no data at all needs another's batch to idle on."""
        holder = [None if batch is None else {k: v.cpu() if torch.is_tensor(v) else v for k, v in batch.items()}]
        source = owner if self.group is None else distributed.get_global_rank(self.group, owner)
        distributed.broadcast_object_list(holder, source, self.group, device_of(self.group))
        return holder[0]


def device_of(group: "distributed.ProcessGroup | None") -> torch.device:
    """Where the group's backend wants its tensors: the CPU if it can, or else this rank's accelerator."""
    kinds = [pair.split(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    bound = (group or distributed.group.WORLD).bound_device_id
    return bound or torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())


def _idle(batch: Any) -> dict[str, Any]:
    return {**batch, c.LABELS: torch.full_like(batch[c.LABELS], c.IGNORE).as_subclass(NoLabels)}
