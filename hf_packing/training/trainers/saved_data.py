"""The states of the data in a checkpoint, one for each rank, wherever the ranks' nodes have them."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_packing.core.errors import DataError
from hf_packing.stored.checkpoint import PROCESSES, RANKS, feed_state_name, feed_states_in, load_feed_state
from hf_packing.stored.migrations import Stored, upgraded
from hf_packing.training.feeds.ranks import Ranks


class SavedData:
    """Every rank must make the same calls. A file that some rank cannot see is sent by one that can."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self._ranks = folder, ranks
        self._seen = ranks.gather(feed_states_in(folder))
        self._anywhere = set[int]().union(*self._seen)
        #: Of the first rank, since a folder that was written twice may still have files of further ranks.
        self.first = self._read(min(self._anywhere)) if self._anywhere else {}
        #: The counts of the saved ranks that this rank takes over, as far as ``states`` has come.
        self.counts: Counter[str] = Counter()

    @property
    def ranks(self) -> int:
        return int(self.first["settings"][RANKS])

    def states(self, needs_all: bool) -> Iterator[tuple[int, Stored]]:
        """Those of the saved ranks; only this rank's own if there are as many ranks, and each has its file."""
        ranks, count = self._ranks, self.ranks
        usual = ranks.together if count == ranks.count else max(1, len(self._anywhere) // count)
        together = self.first["settings"].get(PROCESSES, count * usual) // count
        missing = [rank for rank in range(count) if rank * together not in self._anywhere]
        if missing and (needs_all or count == ranks.count):
            raise DataError(
                f"{self.folder / feed_state_name(missing[0] * together)} is missing, so the checkpoint is not whole: "
                f"it was saved by {count} ranks. If their nodes share no disk, copy each node's "
                f"{feed_state_name('*')} into this folder on any node. Otherwise resume from an earlier checkpoint"
            )
        has_own = count == ranks.count and all(rank * together in seen for rank, seen in enumerate(self._seen))
        for rank in [ranks.rank] if has_own else (rank for rank in range(count) if rank not in missing):
            state = self._load(rank * together) if has_own else self._read(rank * together)
            if state["settings"][RANKS] != count:
                raise DataError(f"{self.folder} has files of two runs: resume from an earlier checkpoint")
            self.counts.update(state["counts"] if rank % ranks.count == ranks.rank else {})
            yield rank, state

    def _read(self, process: int) -> Stored:
        holders = [rank for rank, seen in enumerate(self._seen) if process in seen]
        if len(holders) == self._ranks.count:
            return self._load(process)
        return self._ranks.gather(self._load(process) if self._ranks.rank == holders[0] else {})[holders[0]]

    def _load(self, process: int) -> Stored:
        path = self.folder / feed_state_name(process)
        with damage_reported(path):
            return upgraded(load_feed_state(path), "data state")


@contextmanager
def damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is damaged: {error!r}. Resume from an earlier checkpoint") from error
