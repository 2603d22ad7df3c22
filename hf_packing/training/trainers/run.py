"""A prepared trainer's run: its feed's position in each checkpoint, and its figures in the logs."""

import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from hf_packing.compat.trainer import BEGIN_TRAINING, SAVE_ON_EVERY_RANK, add_callback, load_with, override
from hf_packing.core.errors import DataError, SetupError, printable
from hf_packing.executors.stream.reader import as_text
from hf_packing.stored.checkpoint import feed_state, feed_state_name, read_feed_state
from hf_packing.stored.migrations import Stored
from hf_packing.training.collators.rows import Batch
from hf_packing.training.feeds.batches import SOURCE, IdleBatch
from hf_packing.training.feeds.feed import Feed
from hf_packing.training.trainers.loaders import feed_for

_TO_GO_ON = "To go on without the place in the data, pass ignore_data_skip=True"


def attach(trainer: Trainer) -> None:
    run = _Run(trainer)
    load_with(trainer, feed_for)
    override(trainer, BEGIN_TRAINING, run.begin)
    override(trainer, "get_resumed_dataloader", run.resumed_loader)
    override(trainer, SAVE_ON_EVERY_RANK, run.save)
    override(trainer, "log", run.log)
    override(trainer, "compute_loss", _nothing_if_idle)
    add_callback(trainer, run)


def _nothing_if_idle(
    compute_loss: Callable[..., Any], model: torch.nn.Module, inputs: Batch, *more: Any, **keywords: Any
) -> Any:
    """A classifier's labels cannot be switched off, and a router adds a loss of its own."""
    loss = compute_loss(model, inputs, *more, **keywords)
    return loss * 0 if isinstance(inputs, IdleBatch) and torch.is_tensor(loss) else loss


class _Run(TrainerCallback):  # type: ignore[misc]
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
            state = feed_state(self._settings(self.feed), self.position, self.counts)
            Path(folder, feed_state_name(self.trainer.args.process_index)).write_text(as_text(state), encoding="utf-8")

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
        settings = {
            "number of ranks": feed.options.ranks.count,
            "streaming": feed.position() is not None,
            **feed.settings(),
        }
        if feed.position() is None:  # the trainer finds its place by counting steps
            settings["batch size"] = feed.batch_size
            settings["gradient accumulation"] = self.trainer.args.gradient_accumulation_steps
        return settings

    def _load(self, feed: Feed, folder: Path) -> None:
        path, first = (folder / feed_state_name(process) for process in (self.trainer.args.process_index, 0))
        if not path.exists() and not first.exists():
            epochs = self.trainer.state.epoch or 0
            # Without `prepare`, a Dataset's first epoch has the same batches, and a later one has not.
            if feed.position() is not None or (epochs > 1 and epochs % 1):
                raise SetupError(f"{folder} holds no state of the data: it is not from a prepared trainer. {_TO_GO_ON}")
            return
        try:
            stored = json.loads((path if path.exists() else first).read_text(encoding="utf-8"))
            changes, self.position, self.counts = read_feed_state(stored, self._settings(feed))
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is damaged: {error!r}. Resume from an earlier checkpoint") from error
        if changes:
            raise SetupError(f"{folder} cannot be resumed exactly, since it has {changes}. {_TO_GO_ON}")
        if not path.exists():
            raise DataError(f"{path} is missing, so the checkpoint is not whole: resume from an earlier one")
        feed.counts = self.counts.copy()
        feed.resume(self.position, 0)
