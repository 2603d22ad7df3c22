"""A prepared trainer's run: its feed's position in each checkpoint, and its figures in the logs."""

import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from hf_packing.core.errors import DataError, SetupError, printable
from hf_packing.executors.stream.reader import as_text
from hf_packing.stored.checkpoint import feed_state, feed_state_name, load_feed_state, read_feed_state, write_feed_state
from hf_packing.stored.migrations import Stored
from hf_packing.training.feeds.collate import SOURCE
from hf_packing.training.feeds.dataset_feed import STORED_EPOCH, DatasetFeed
from hf_packing.training.feeds.feed import Feed

_ONLY_THE_MODEL = "it was saved with save_only_model=True"
_TO_GO_ON = "To go on without the place in the data, pass ignore_data_skip=True"


class Run(TrainerCallback):  # type: ignore[misc]
    """Does nothing while the trainer has a loader of its own."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.feed: Feed | None = None
        #: The feed's position and counts at the end of the latest step, and its counts at the latest log.
        self.position: Stored | None = None
        self.counts: Counter[str] = Counter()
        self.logged: Counter[str] = Counter()
        #: The time in steps since the latest log, which leaves out evaluating and saving.
        self.seconds = self.clock = 0.0

    def begin(self, begin: Callable[..., Any], max_steps: int, loader: object, checkpoint: str | None) -> Any:
        self.feed = loader if isinstance(loader, Feed) else None
        self.position, self.counts, self.seconds = None, Counter(), 0.0
        if self.feed is not None and checkpoint is not None and not self.trainer.args.ignore_data_skip:
            self._load(self.feed, Path(checkpoint))
        self.logged = self.counts.copy()
        return begin(max_steps, loader, checkpoint)

    def resumed_loader(self, resumed_loader: Callable[..., Any], loader: object, batches: int) -> Any:
        if not isinstance(loader, Feed):
            return resumed_loader(loader, batches)
        loader.resume(self.position, batches)
        return loader

    def save(self, save: Callable[[str], None], folder: str) -> None:
        save(folder)
        if self.feed is not None:
            state, arguments = feed_state(self._settings(self.feed), self.position, self.counts), self.trainer.args
            is_uploaded = arguments.hub_strategy in ("checkpoint", "all_checkpoints")
            write_feed_state(Path(folder, feed_state_name(arguments.process_index)), as_text(state), is_uploaded)

    def log(self, log: Callable[..., None], logs: dict[str, float], *more: Any, **keywords: Any) -> None:
        if self.feed is not None and "loss" in logs:  # which every rank logs, at the end of a step
            logs.update(self._figures(self.feed))
        log(logs, *more, **keywords)

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        if self.feed is not None:
            self.position, self.counts = self.feed.position(), self.feed.counts.copy()
        self.seconds += time.perf_counter() - self.clock
        self._start_clock()

    def _start_clock(self, *arguments: Any, **keywords: Any) -> None:
        self.clock = time.perf_counter()

    on_train_begin = on_evaluate = on_save = _start_clock

    def _figures(self, feed: Feed) -> dict[str, float]:
        """Speed and fill since the latest log, and the shares since the start."""
        of_ranks = feed.options.ranks.gather((self.counts, self.counts - self.logged))
        total, recent = (sum(counts, Counter[str]()) for counts in zip(*of_ranks, strict=True))
        seconds, self.seconds, self.logged = self.seconds, 0.0, self.counts
        if not recent["tokens"] or not recent["slots"]:
            return {}
        sources = sorted(name for name in total if name.startswith(SOURCE))
        shares = {f"share/{printable(name.removeprefix(SOURCE))}": total[name] / total["tokens"] for name in sources}
        return {"tokens_per_second": recent["tokens"] / seconds, "fill": recent["tokens"] / recent["slots"], **shares}

    def _settings(self, feed: Feed) -> Stored:
        settings = {"number of ranks": feed.options.ranks.count, "streaming": feed.position() is not None}
        if feed.position() is None:  # the trainer finds its place by counting steps
            settings["batch size"] = feed.batch_size
            settings["gradient accumulation"] = self.trainer.args.gradient_accumulation_steps
        return settings | feed.settings()

    def _load(self, feed: Feed, folder: Path) -> None:
        path, first = (folder / feed_state_name(process) for process in (self.trainer.args.process_index, 0))
        if not path.exists() and not first.exists():
            return self._load_without_state(feed, folder)
        try:
            stored = load_feed_state(path if path.exists() else first)
            if isinstance(feed, DatasetFeed):
                feed.stored_epoch = stored["settings"].get(STORED_EPOCH)
            changes, self.position, self.counts = read_feed_state(stored, self._settings(feed))
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is damaged: {error!r}. Resume from an earlier checkpoint") from error
        if changes:
            raise SetupError(f"{folder} cannot be resumed exactly, since it has {changes}. {_TO_GO_ON}")
        if not path.exists():
            raise DataError(f"{path} is missing, so the checkpoint is not whole: resume from an earlier one")
        feed.counts = self.counts.copy()
        feed.resume(self.position, 0)

    def _load_without_state(self, feed: Feed, folder: Path) -> None:
        """A ``Dataset``'s place follows from the number of steps, unless that epoch was packed afresh."""
        state = self.trainer.state
        epoch, part = divmod(state.epoch or 0, 1)
        if isinstance(feed, DatasetFeed) and not (epoch and part):
            return
        is_whole = any(folder.glob("rng_state*"))
        if not is_whole or not isinstance(feed, DatasetFeed) or any("fill" in entry for entry in state.log_history):
            why = "the file was removed, or the trainer was not prepared" if is_whole else _ONLY_THE_MODEL
            raise SetupError(f"{folder} holds no state of the data: {why}. {_TO_GO_ON}")
        feed.stored_epoch = int(epoch)
