"""``DataPlace``: a trainer's place in its data, saved with each checkpoint and resumed on any number of ranks."""

import base64
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_packing.compat.loaders import batch_sampler_of
from hf_packing.core.errors import SetupError
from hf_packing.executors.stream.reader import as_text
from hf_packing.stored.checkpoint import (
    PROCESSES,
    RANKS,
    changed_setting,
    feed_state,
    feed_state_name,
    write_feed_state,
)
from hf_packing.stored.migrations import Stored
from hf_packing.training.feeds.dataset_feed import STORED_EPOCH, DatasetFeed
from hf_packing.training.feeds.feed import Feed
from hf_packing.training.feeds.reshaped_loader import ReshapedLoader
from hf_packing.training.feeds.step_shape import StepShape
from hf_packing.training.feeds.stream_feed import StreamFeed
from hf_packing.training.steps.step import ranks_of
from hf_packing.training.trainers.saved_data import SavedData, damage_reported

_ONLY_THE_MODEL = "it was saved with save_only_model=True"
_TO_GO_ON = "To go on without the place in the data, pass ignore_data_skip=True"
_SHAPE = (RANKS, "batch size", "gradient accumulation")
_FIRST_SHAPE, _OWN_LOADER, _GENERATOR = "first shape", "own loader", "generator"


class DataPlace:
    """For one run. The trainer is to use ``loader``, which stands at the place of the ``checkpoint``."""

    def __init__(self, trainer: Trainer, loader: Any, checkpoint: str | None) -> None:
        self.trainer, self.loader, self.checkpoint = trainer, loader, checkpoint
        self.feed = loader if isinstance(loader, Feed) else None
        together = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
        self._ranks = ranks_of(trainer, together)
        self._first = self._shape = self._shape_now(trainer.args.world_size // together)
        batches = batch_sampler_of(loader)
        #: The trainer's own batch sampler. That of GRPO, whose batches are those of a generation, does not count.
        self._batches: Any = batches if batches is not None and batches.batch_size == self._shape.batch_size else None
        self._generator = _generator_of(getattr(batches, "sampler", None))
        #: Its state when this epoch began, and that in the checkpoint.
        self._epoch_state: str | None = None
        self._saved_state: str | None = None
        if checkpoint is not None and not trainer.args.ignore_data_skip:
            with damage_reported(Path(checkpoint, feed_state_name("*"))):
                self._load(SavedData(Path(checkpoint), self._ranks))
        self.note_step()

    def note_step(self) -> None:
        """The feed's position and counts at the end of a step are the ones to save."""
        self._position = self.feed.position() if self.feed is not None else None
        self.counts = self.feed.counts.copy() if self.feed is not None else Counter[str]()

    def begin_epoch(self) -> None:
        """Left to itself, a resumed trainer would draw another order for the epoch that it is in."""
        if self._generator is not None:
            if self._saved_state is not None:
                self._generator.set_state(torch.tensor(list(base64.b64decode(self._saved_state)), dtype=torch.uint8))
            self._epoch_state, self._saved_state = _state_of(self._generator), None

    def save(self, folder: str) -> None:
        arguments = self.trainer.args
        shapes = {**dict(zip(_SHAPE, self._shape, strict=True)), _FIRST_SHAPE: self._first}
        settings = {**shapes, PROCESSES: arguments.world_size, **self._settings()}
        if self._generator is not None:
            is_within_epoch = (self.trainer.state.epoch or 0) % 1
            settings[_GENERATOR] = self._epoch_state if is_within_epoch else _state_of(self._generator)
        state = as_text(feed_state(settings, self._position, self.counts))
        is_uploaded = arguments.hub_strategy in ("checkpoint", "all_checkpoints")
        write_feed_state(Path(folder, feed_state_name(arguments.process_index)), state, is_uploaded)

    def _shape_now(self, ranks: int) -> StepShape:
        arguments, accumulation = self.trainer.args, self.trainer.args.gradient_accumulation_steps
        if self.feed is not None:
            return StepShape(ranks, self.feed.batch_size, accumulation)
        size = self.trainer.get_total_train_batch_size(arguments) // (ranks * accumulation)
        return StepShape(1 if self.trainer.accelerator.split_batches else ranks, size, accumulation)

    def _settings(self) -> Stored:
        """What must not change."""
        if self.feed is None:
            return {_OWN_LOADER: True}
        return {"streaming": isinstance(self.feed, StreamFeed), **self.feed.settings()}

    def _load(self, saved: SavedData) -> None:
        settings, feed = saved.first and saved.first["settings"], self.feed
        if not settings or (feed is not None and settings.get(_OWN_LOADER)):
            return self._load_without_state(saved.folder)
        if not settings.get("streaming") and not isinstance(feed, StreamFeed):
            self._continue(StepShape(*settings.get(_FIRST_SHAPE) or map(settings.__getitem__, _SHAPE)), saved.folder)
        if feed is None:
            self._saved_state = settings.get(_GENERATOR)
            return None
        if isinstance(feed, DatasetFeed):
            feed.stored_epoch = settings.get(STORED_EPOCH)
        if change := changed_setting(settings, self._settings()):
            raise SetupError(f"{saved.folder} cannot be resumed exactly, since it has {change}. {_TO_GO_ON}")
        states = saved.states(needs_all=isinstance(feed, StreamFeed))
        feed.resume(((rank, state["position"]) for rank, state in states), saved.ranks)
        feed.counts = saved.counts

    def _continue(self, first: StepShape, folder: Path) -> None:
        """The trainer finds its place in a ``Dataset`` by counting steps."""
        if first.rows != self._shape.rows:
            raise SetupError(
                f"{folder} cannot be resumed exactly, since it has another number of rows in a step: {first}, "
                f"and now {self._shape}. {first.advice(self._shape.ranks)}. {_TO_GO_ON}"
            )
        self._first = first
        if isinstance(self.feed, DatasetFeed):
            self.feed.keep_steps_of(first)
        elif first != self._shape and self._batches is not None and self._deals_whole_batches():
            self.loader = ReshapedLoader(self.loader, self._batches, first, self._shape, self._ranks)

    def _deals_whole_batches(self) -> bool:
        """Sequence parallelism cuts them up, and XLA's ranks cannot talk through ``torch.distributed``."""
        return self._ranks.count == self._shape.ranks and self._ranks.together == self.trainer.get_tp_size()

    def _load_without_state(self, folder: Path) -> None:
        """A ``Dataset``'s place follows from the number of steps, unless that epoch was packed afresh."""
        state = json.loads((folder / TRAINER_STATE_NAME).read_text(encoding="utf-8"))
        processes = len(set[str]().union(*self._ranks.gather({path.name for path in folder.glob("rng_state*")})))
        (epoch, part), feed = divmod(state["epoch"] or 0, 1), self.feed
        if isinstance(feed, StreamFeed) or (isinstance(feed, DatasetFeed) and epoch and part):
            if not processes or isinstance(feed, StreamFeed) or any("fill" in each for each in state["log_history"]):
                why = "the file was removed, or the trainer was not prepared" if processes else _ONLY_THE_MODEL
                raise SetupError(f"{folder} holds no state of the data: {why}. {_TO_GO_ON}")
            feed.stored_epoch = int(epoch)
        if first := self._shape_in(state, processes // self._ranks.together):
            self._continue(first, folder)

    def _shape_in(self, state: Stored, ranks: int) -> StepShape | None:
        """That of a trainer which saved none. Its accumulation shows in how far its steps took it through an epoch."""
        size, steps = state.get("train_batch_size"), state["global_step"]
        if not ranks or not size or (self.feed is None and self._batches is None):
            return None
        rows = len(self._batches.sampler if self.feed is None else self.feed.dataset)
        batches = (math.floor if self.trainer.args.dataloader_drop_last else math.ceil)(rows / (ranks * size))

        def fits(accumulation: int) -> bool:
            epochs, rest = divmod(steps, -(-batches // accumulation))
            return math.isclose(epochs + rest * accumulation / batches, state["epoch"] or 0, rel_tol=1e-12)

        same, rest = divmod(self._shape.rows, ranks * size)
        # At the end of an epoch, too many would fit to rule out that the data is new.
        others = range(1, batches + 1) if (state["epoch"] or 0) % 1 else ()
        found = next(filter(fits, [*([same] if batches and not rest else []), *others]), None)
        return StepShape(ranks, size, found) if found else None


def _generator_of(sampler: Any) -> torch.Generator | None:
    """That from which it draws one epoch's order after the other, unless the epoch's number decides."""
    own = getattr(sampler, "generator", None)
    if isinstance(own, torch.Generator) and not hasattr(sampler, "set_epoch"):
        return own
    return torch.default_generator if isinstance(sampler, LengthGroupedSampler) else None


def _state_of(generator: torch.Generator) -> str:
    return base64.b64encode(generator.get_state().numpy().tobytes()).decode()
