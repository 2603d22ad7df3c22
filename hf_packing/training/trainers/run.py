"""A prepared trainer's run: its place in the data in each checkpoint, and its figures in the logs."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from accelerate.utils import recursively_apply
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length

from hf_packing.compat.loaders import TRAINING_LOOP
from hf_packing.core.attributes import setting
from hf_packing.core.errors import SetupError, printable
from hf_packing.training.feeds.collate import SOURCE
from hf_packing.training.feeds.feed import Feed
from hf_packing.training.feeds.reshaped_loader import ReshapedLoader
from hf_packing.training.trainers.resume import DataPlace


class Run(TrainerCallback):  # type: ignore[misc]
    """Its methods that take one of the trainer's go around that."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.place: DataPlace | None = None
        self.checkpoint: str | None = None
        #: The feed's counts at the latest log.
        self.logged: Counter[str] = Counter()
        #: The time in steps since the latest log, which leaves out evaluating and saving.
        self.seconds = self.clock = 0.0

    @property
    def feed(self) -> Feed | None:
        return self.place.feed if self.place else None

    @property
    def wrappers(self) -> dict[str, Callable[..., Any]]:
        """The length of a resumed loader depends on the checkpoint, so that is read before the steps are counted."""
        return {
            TRAINING_LOOP: self._training_loop,
            "set_initial_training_values": self._count_steps,
            "get_resumed_dataloader": self._resumed_loader,
        }

    def begin(self, begin: Callable[..., Any], max_steps: int, loader: object, checkpoint: str | None) -> Any:
        if self.place is None or self.place.checkpoint != checkpoint:  # its data has prepared it only within `train`
            length = _length(loader)
            self.place = DataPlace(self.trainer, loader, checkpoint)
            if _length(self.place.loader) != length:
                raise SetupError("to resume with other ranks or batches, call hp.prepare(trainer) before train")
        self.logged, self.seconds = self.place.counts, 0.0
        return begin(max_steps, self.place.loader, checkpoint)

    def save(self, save: Callable[[str], None], folder: str) -> None:
        save(folder)
        if self.place is not None:
            self.place.save(folder)

    def log(self, log: Callable[..., None], logs: dict[str, float], *more: Any, **keywords: Any) -> None:
        if self.place and self.feed is not None and "loss" in logs:  # which every rank logs, at the end of a step
            logs.update(self._figures(self.feed, self.place.counts))
        log(logs, *more, **keywords)

    def gathering(self) -> AbstractContextManager[None]:
        """Around a batch. TRL gathers a value for each row, and takes it that all ranks have as many."""
        loader, accelerator = self.place.loader if self.place else None, self.trainer.accelerator
        if not isinstance(loader, ReshapedLoader) or not loader.is_uneven:
            return nullcontext()
        return setting(accelerator, gather=partial(recursively_apply, partial(loader.ranks.join, accelerator.gather)))

    def on_epoch_begin(self, *arguments: Any, **keywords: Any) -> None:
        if self.place is not None:
            self.place.begin_epoch()

    def _weigh_next_batch(self, *arguments: Any, **keywords: Any) -> None:
        if self.place is not None and isinstance(self.place.loader, ReshapedLoader):
            self.trainer.current_gradient_accumulation_steps = self.place.loader.divisors.popleft()

    on_step_begin = on_substep_end = _weigh_next_batch

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        if self.place is not None:
            self.place.note_step()
        self.seconds += time.perf_counter() - self.clock
        self._start_clock()

    def _start_clock(self, *arguments: Any, **keywords: Any) -> None:
        self.clock = time.perf_counter()

    on_train_begin = on_evaluate = on_save = _start_clock

    def _training_loop(self, loop: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.place = None
        with setting(self, checkpoint=keywords.get("resume_from_checkpoint")):
            return loop(*arguments, **keywords)

    def _count_steps(self, count: Callable[..., Any], args: Any, dataloader: Any, *more: Any, **keywords: Any) -> Any:
        if self.checkpoint is not None:
            self.place = DataPlace(self.trainer, dataloader, self.checkpoint)
            dataloader = self.place.loader
        return count(args, dataloader, *more, **keywords)

    def _resumed_loader(self, resumed_loader: Callable[..., Any], loader: object, batches: int) -> Any:
        if not isinstance(loader, Feed | ReshapedLoader):
            return resumed_loader(loader, batches)
        loader.skip(batches)
        return loader

    def _figures(self, feed: Feed, counts: Counter[str]) -> dict[str, float]:
        """Speed and fill since the latest log, and the shares since the start."""
        of_ranks = feed.options.ranks.gather((counts, counts - self.logged))
        total, recent = (sum(each, Counter[str]()) for each in zip(*of_ranks, strict=True))
        seconds, self.seconds, self.logged = self.seconds, 0.0, counts
        if not recent["tokens"] or not recent["slots"]:
            return {}
        sources = sorted(name for name in total if name.startswith(SOURCE))
        shares = {f"share/{printable(name.removeprefix(SOURCE))}": total[name] / total["tokens"] for name in sources}
        return {"tokens_per_second": recent["tokens"] / seconds, "fill": recent["tokens"] / recent["slots"], **shares}


def _length(loader: Any) -> int | None:
    return len(loader) if has_length(loader) else None
