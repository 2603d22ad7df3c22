"""``StepLoader``: the steps of a training loop of your own, each divided into passes and dealt to the ranks."""

import copy
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import IterableDataset

from hf_packing.compat import patches
from hf_packing.core.errors import SetupError, check_int, check_optional_int
from hf_packing.core.ledger import Ledger
from hf_packing.executors.stream.reader import as_text
from hf_packing.stored.loader_state import Place, loader_state, read_loader_state
from hf_packing.stored.migrations import Stored
from hf_packing.training.batches.layout import Row
from hf_packing.training.collators.examples import has_tokens
from hf_packing.training.collators.rows import COLUMNS_READ
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.feeds.step_rows import IndexedRows, StreamedRows, drop_reason
from hf_packing.training.isolation.model_parts import has_peers
from hf_packing.training.loops.accumulation import without_sync, without_update
from hf_packing.training.loops.divider import Collator, Divider
from hf_packing.training.loops.loss_scale import Pass, watched


class Step:
    """One rank's batches for one optimizer step. Every rank has as many."""

    def __init__(
        self, passes: list[Pass], on_use: Callable[[], None], device: Any = None, non_blocking: bool = False
    ) -> None:
        self._passes, self._on_use = passes, on_use
        self._move = partial(Pass.to, device=device, non_blocking=non_blocking)

    def __len__(self) -> int:
        return len(self._passes)

    def __iter__(self) -> Iterator[Pass]:
        self._on_use()
        return self._until_last(without_update, watched(map(self._move, self._passes)))

    def to(self, device: "torch.device | str | int", non_blocking: bool = False) -> "Step":
        """The same step, whose batches each go to the device when their turn comes."""
        return Step(self._passes, self._on_use, device, non_blocking)

    def sync_last(self, model: torch.nn.Module) -> Iterator[Pass]:
        """The batches, during all but the last of which DDP, FSDP or DeepSpeed only accumulates the gradients."""
        yield from self._until_last(partial(without_sync, model), iter(self))

    def _until_last(self, within: Callable[[], AbstractContextManager[None]], passes: Iterator[Pass]) -> Iterator[Pass]:
        for number, batch in enumerate(passes, 1):
            with within() if number < len(self) else nullcontext():
                yield batch


class StepLoader:
    """Yields the steps of an epoch, and a step yields batches. Iterating it again gives the next epoch.

    ``model(**batch).loss.backward()`` for each batch of a step gives the gradient of the step's mean loss, also where
    ranks average their gradients. Multiply a loss of your own by ``batch["loss_scale"]``, and move a step to a device
    with ``step.to(device)``. Every rank makes the same loader, of the whole dataset, and iterates it.

    Args:
        dataset: Encoded rows, packs or buckets, in a ``Dataset``, a sequence or a stream.
        collator: It is given the examples of one pass, a row for each.
        batch_size: The rows of one step, on all ranks together.
        max_tokens: The most tokens that a pass computes, unless one example has more. By default a pass holds as many
            as the step's longest row, or 2,048 if that is more.
        seed: Decides the order of each epoch, its packs, and what the collator draws.
    """

    def __init__(
        self, dataset: Any, collator: Collator, batch_size: int, max_tokens: int | None = None, seed: int = 0
    ) -> None:
        if not callable(collator):
            raise SetupError(
                f"collator must be callable, as hp.PackedCollator(model) is, got {type(collator).__name__}"
            )
        batch_size, self._seed = check_int("batch_size", batch_size), check_int("seed", seed, minimum=0)
        self._options = {"batch_size": batch_size, "seed": self._seed}
        self._divide = Divider(collator, check_optional_int("max_tokens", max_tokens))
        columns = getattr(collator, "columns", COLUMNS_READ) if self._divide.is_ours else None
        self._rows: IndexedRows | StreamedRows
        if isinstance(dataset, IterableDataset):
            self._rows = StreamedRows(dataset, batch_size)
        elif isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, Mapping | str):
            self._rows = IndexedRows(dataset, batch_size, self._seed, columns)
        else:
            raise SetupError(
                f"StepLoader takes a Dataset, a sequence of rows or an IterableDataset, got {type(dataset).__name__}: "
                "choose a split, or wrap a generator with IterableDataset.from_generator"
            )
        #: After the step that is being trained, and where the next iteration begins.
        self._place = self._start = Place()
        self._unknown_fields: Stored = {}

    def __len__(self) -> int:
        """The steps of a whole epoch. A stream has no length."""
        if isinstance(self._rows, StreamedRows):
            raise TypeError("a StepLoader on a stream has no len()")
        return len(self._rows)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """That which is being iterated, or else the next."""
        return self._place.epoch

    def set_epoch(self, epoch: int) -> None:
        """Have the next iteration give this epoch. If a loaded state is within it, it still goes on from there."""
        if check_int("epoch", epoch, minimum=0) != self._start.epoch:
            self._start = Place(int(epoch))
        self._place = self._start

    @property
    def sampler(self) -> "StepLoader":
        """Itself. Lightning calls ``set_epoch`` on this."""
        return self

    def __iter__(self) -> Iterator[Step]:
        patches.apply(patches.When.STEP_LOADER)
        ranks, start, following = self._ranks(), self._start, Place(self._start.epoch + 1)
        self._check_ranks_agree(ranks)
        last: list[Place] = []
        for number, (rows, after) in enumerate(self._rows.steps(start, ranks)):
            passes = self._divide(_usable(rows), ranks, (self._seed, after.epoch, after.step))
            if not passes:
                continue
            self._place, last = after, [after]
            if number or (isinstance(self._rows, Sized) and after.step == len(self._rows)):
                self._start = following
            # A look at the first step after a resume does not give up the rest of that epoch.
            yield Step(passes, partial(self._use, last, None if start.step else start))
        self._place = self._start = following
        last[:] = [following]

    def _use(self, after: list[Place], begun: Place | None) -> None:
        """Lightning reads a stream one step ahead, so the place follows the step whose batches are taken."""
        self._place = after[0]
        if self._start is begun:
            self._start = Place(begun.epoch + 1)

    def state_dict(self) -> Stored:
        """The place after the current step, as JSON. It is the same on every rank, and one may ask for it alone."""
        return dict(json.loads(as_text(loader_state(self._settings(), self._place, self._unknown_fields))))

    def load_state_dict(self, state: Stored) -> None:
        """The next iteration gives the rest of that epoch, on any number of ranks and with any ``max_tokens``.

        Raises ``SetupError`` for a state of other rows, or of another ``batch_size`` or ``seed``.
        """
        self._start, self._unknown_fields = read_loader_state(copy.deepcopy(state), self._settings())
        self._place = self._start

    def _settings(self) -> Stored:
        return {**self._rows.settings, **self._options}

    def _ranks(self) -> Ranks:
        """Found late, since Lightning starts its process group after the loader is made."""
        if not has_peers():
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                raise SetupError(
                    "WORLD_SIZE names several ranks, but there is no process group, so each would train every example: "
                    "call torch.distributed.init_process_group before you iterate the StepLoader"
                )
            return Ranks()
        packed = self._divide.planner.packed
        together = getattr(packed and packed.model, "tp_size", None) or 1
        return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size(), together)

    def _check_ranks_agree(self, ranks: Ranks) -> None:
        if ranks.count == 1:
            return
        own = {**self._settings(), "max_tokens": self._divide.planner.max_tokens, "place": self._start[:2]}
        names = [name for other in ranks.gather(own) for name in own if other.get(name) != own[name]]
        if names:
            raise SetupError(
                f"the ranks' StepLoaders differ in their {names[0]}, so some examples would be lost and others "
                "repeated: give every rank the whole dataset, the same arguments and the same state"
            )


def _usable(rows: Sequence[Row]) -> list[Row]:
    """Where rows are made as they are read, only now do we see those that failed."""
    ledger = Ledger(rows=len(rows))
    for row in (row for row in rows if not has_tokens(row)):
        ledger.drop(drop_reason(row), np.zeros(1, np.int64))
    ledger.warn()
    return list(filter(has_tokens, rows))
