"""Batch samplers that plan afresh each epoch, from sizes alone."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
from numpy.typing import ArrayLike

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError, SetupError, check_int
from hf_packing.core.ledger import Ledger
from hf_packing.core.ragged import Ints, offsets_of, ranges
from hf_packing.planning.arrays import Shuffler, as_lengths
from hf_packing.planning.aspect import AspectRatio
from hf_packing.planning.batches import Batches, BatchLimits, plan_batches
from hf_packing.planning.boundaries import fit_shapes, padded_shapes
from hf_packing.planning.budget import TOKENS
from hf_packing.planning.plan import PLANNER_VERSION, PlanOptions, make_plan, spread
from hf_packing.planning.ranks import level_steps
from hf_packing.stored.checkpoint import Parts, read_sampler_state, sampler_state
from hf_packing.stored.migrations import Stored, defaults_of

# How often a jittered plan is drawn in search of one with no more batches than the steady one.
_DRAWS = 4


class EpochSampler:
    """Every rank computes the same plan from the seed and the epoch, and takes its own share."""

    #: What a later release had added to the state that was loaded.
    _unknown_fields: Stored | None = None
    #: How many batches of the epoch's last part the loop has taken, if a loader that reads ahead has said so.
    _taken: int | None = None
    #: For a loop that needs one length, also in an epoch that began on other ranks.
    _fixed_length: int | None = None

    def __init__(self, sizes: Ints, options: Stored, num_replicas: int, rank: int, seed: int) -> None:
        self.num_replicas = check_int("num_replicas", num_replicas)
        self.rank = check_int("rank", rank, minimum=0, maximum=self.num_replicas - 1)
        self.seed = check_int("seed", seed, minimum=0)
        self.epoch = 0
        # Rows that failed in a template have no tokens, and keep their place in the dataset.
        usable = (sizes.reshape(len(sizes), -1) > 0).all(axis=1) if len(sizes) else np.zeros(0, bool)
        ledger = Ledger(rows=len(sizes))
        ledger.drop(c.NO_SIZE, np.flatnonzero(~usable))
        ledger.warn()
        self._rows, self._sizes = np.flatnonzero(usable), sizes[usable]
        digest = hashlib.sha256(sizes.astype("<i8").tobytes()).hexdigest()[:16]
        self._options = {**options, "sizes": digest, "seed": self.seed}
        #: For each earlier part of this epoch that ran on another number of ranks: that number, and its steps.
        self._earlier: list[tuple[int, int]] = []
        self._planned: tuple[object, list[Ints]] | None = None
        self._start = self._yielded = 0
        self._is_resuming = False

    def _plan(self, seed: tuple[int, int], ranks: int) -> list[Ints]:
        """An epoch's batches, step by step: the first ``ranks`` are the first step."""
        raise NotImplementedError

    def _batches(self) -> list[Ints]:
        """This rank's, after the earlier parts of the epoch."""
        key = (self.epoch, tuple(self._earlier))
        if self._planned is None or self._planned[0] != key:
            counts = [*(ranks for ranks, _ in self._earlier), self.num_replicas]
            batches = self._plan((self.seed, self.epoch), counts[0])
            for (ranks, steps), next_ranks in zip(self._earlier, counts[1:], strict=True):
                batches = _dealt_anew(batches[ranks * steps :], next_ranks)
            self._planned = key, batches[self.rank :: self.num_replicas]
        return self._planned[1]

    def set_epoch(self, epoch: int) -> None:
        if check_int("epoch", epoch, minimum=0) != self.epoch:
            self.epoch, self._start, self._yielded, self._earlier = int(epoch), 0, 0, []
            self._taken = None

    @property
    def sampler(self) -> "EpochSampler":
        """Itself. Lightning and accelerate call ``set_epoch`` on this."""
        return self

    def _deal_to(self, ranks: int, rank: int) -> None:
        """Take on the ranks of a loader, and keep the place of a loaded state."""
        if self.num_replicas == 1 and ranks > 1:
            parts = [part for part in (*self._earlier, (1, self._start)) if part[1] and self._is_resuming]
            self.num_replicas, self.rank, self._planned = ranks, rank, None
            self.load_state_dict(self._state(self.epoch, parts or [(ranks, 0)]))
            self._is_resuming = bool(parts)
        elif (self.num_replicas, self.rank) != (ranks, rank):
            raise SetupError(
                f"the sampler is rank {self.rank} of {self.num_replicas}, but its loader is rank {rank} of {ranks}: "
                "leave out num_replicas and rank, and it takes those of the loader"
            )

    def __len__(self) -> int:
        return self._fixed_length or sum(steps for _, steps in self._earlier) + len(self._batches())

    def __iter__(self) -> Iterator[list[int]]:
        """A loaded state holds until its epoch has been gone through, so that a look at one batch does not undo it."""
        if not self._is_resuming:
            self._earlier, self._start = [], 0
        self._yielded, self._taken, batches = self._start, None, self._batches()
        self._is_resuming &= self._yielded < len(batches)
        for batch in batches[self._yielded :]:
            self._yielded += 1
            self._is_resuming &= self._yielded < len(batches)
            yield self._rows[batch].tolist()

    def state_dict(self) -> Stored:
        """The same on every rank. It counts batches handed out, which a plain DataLoader's workers ask for early."""
        taken = self._yielded if self._taken is None else self._taken
        return self._state(self.epoch, [*self._earlier, (self.num_replicas, taken)])

    def _state(self, epoch: int, parts: Parts) -> Stored:
        return sampler_state(self._options, PLANNER_VERSION, epoch, parts, self._unknown_fields or {})

    def load_state_dict(self, state: Stored) -> None:
        """The state may come from another number of ranks. The rest of its epoch is then dealt out anew.

        Raises ``SetupError`` for a state of other options, and ``DataError`` for one of a later release.
        """
        defaults = defaults_of(type(self)) | {"by": repr(None)}
        self.epoch, parts, self._unknown_fields = read_sampler_state(state, self._options, defaults, PLANNER_VERSION)
        self._start = self._yielded = parts.pop()[1] if parts[-1][0] == self.num_replicas else 0
        self._earlier, self._is_resuming, self._taken = parts, True, None
        self._batches()


def _dealt_anew(batches: list[Ints], ranks: int) -> list[Ints]:
    """The same examples in the same order, with batches halved until every rank has as many."""
    if not batches:
        return []
    examples, offsets = np.concatenate(batches), offsets_of(np.array([len(batch) for batch in batches]))
    extra = -len(batches) % ranks
    if len(batches) + extra > len(examples):
        raise DataError(
            f"the {len(examples)} examples left in this epoch cannot be shared evenly by {ranks} ranks: "
            "finish it on the earlier number of ranks, or go on with the next epoch"
        )
    return np.split(examples, spread(offsets, extra)[1:-1])


def _lengths(lengths: ArrayLike, name: str = "lengths") -> Ints:
    array = np.asarray(lengths)
    as_lengths(array[array != 0] if array.ndim == 1 else array, name)
    return array.astype(np.int64)


def _refuse_over(sizes: Ints, name: str, limit: int) -> None:
    if (sizes > limit).any():
        row = int(np.argmax(sizes > limit))
        raise DataError(f"example {row} has {sizes[row]} tokens, more than {name}={limit}")


class PackSampler(EpochSampler):
    """A batch sampler whose batches are packs, for ``PackedCollator``. Nothing is written.

    Every epoch and every rank has the same ``len``; each example is used once, and the packs of one step
    are level in attention cost.

    >>> sorted(PackSampler([5, 3, 4, 4], 8))
    [[0, 1], [2, 3]]
    """

    def __init__(
        self, lengths: ArrayLike, max_length: int, *, num_replicas: int = 1, rank: int = 0, seed: int = 0
    ) -> None:
        self._planning, sizes = PlanOptions(max_length), _lengths(lengths)
        _refuse_over(sizes, "max_length", max_length)
        super().__init__(sizes, {"max_length": self._planning.max_length}, num_replicas, rank, seed)
        self._batches()

    def _plan(self, seed: tuple[int, int], ranks: int) -> list[Ints]:
        plan = make_plan({TOKENS: self._sizes}, self._planning, seed)
        offsets = spread(plan.offsets, -len(plan) % ranks)
        steps = level_steps(self._sizes, plan.indices, offsets, ranks, self._planning.max_length, Shuffler((*seed, 1)))
        return [pack for step in steps for pack in step]


class BucketSampler(EpochSampler):
    """A batch sampler over rows of like size, for ``PaddingCollator``. The options are those of ``bucket``.

    ``lengths`` holds one length per row, a ``(source, target)`` pair, or, with ``by=AspectRatio(...)``,
    a ``(width, height)`` pair. Batches are halved until every rank has as many; no row is repeated.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        by: AspectRatio | None = None,
        num_buckets: int | None = None,
        drop_last: bool = False,
        num_replicas: int = 1,
        rank: int = 0,
        seed: int = 0,
    ) -> None:
        self._limits = BatchLimits(batch_size, max_tokens, num_buckets or (by.num_buckets if by else None))
        self._drop_last = drop_last
        given = np.asarray(lengths)
        is_pairs = given.ndim == 2 and given.shape[1] == 2
        sizes = _lengths(given.ravel()).reshape(-1, 2) if is_pairs else _lengths(given)
        if by is not None and (not is_pairs or max_tokens):
            raise SetupError("by=AspectRatio takes a (width, height) pair for each row, and a batch_size alone")
        if max_tokens:
            _refuse_over(sizes.sum(axis=1) if is_pairs else sizes, "max_tokens", max_tokens)
        super().__init__(
            sizes, {**asdict(self._limits), "by": repr(by), "drop_last": drop_last}, num_replicas, rank, seed
        )
        self._sides = self._sizes if is_pairs else np.column_stack([self._sizes, np.zeros_like(self._sizes)])
        self._buckets = None
        if by is not None:
            self._buckets = by.assign(self._sides, by.fit(self._sides, self._limits.num_buckets))
            self._sides = np.broadcast_to([1, 0], self._sides.shape)
        elif num_buckets:
            self._sides = self._buckets = padded_shapes(self._sides, fit_shapes(self._sides, num_buckets), max_tokens)
        self._batches()

    def _plan(self, seed: tuple[int, int], ranks: int) -> list[Ints]:
        # Under a token budget the count depends on the jitter, so the count without it is the one to keep.
        shuffler = Shuffler(seed)
        steady = self._draw(shuffler, jitter=not self._limits.max_tokens)
        count = len(steady.room) + -len(steady.room) % ranks
        draws = (self._draw(shuffler, jitter=True) for _ in range(_DRAWS if self._limits.max_tokens else 0))
        indices, offsets, room = next((draw for draw in draws if len(draw.room) <= count), steady)
        ledger = Ledger(rows=len(self._rows))
        ledger.drop(c.LAST_BATCH, np.delete(self._rows, indices))
        ledger.warn()
        return np.split(indices, spread(offsets, count - len(room))[1:])[:-1]

    def _draw(self, shuffler: Shuffler, jitter: bool) -> Batches:
        batches = plan_batches(self._buckets, self._sides, self._limits, shuffler, jitter)
        if not self._drop_last:
            return batches
        full = batches.room == 0
        counts = np.diff(batches.offsets)[full]
        return Batches(
            batches.indices[ranges(batches.offsets[:-1][full], counts)], offsets_of(counts), batches.room[full]
        )
