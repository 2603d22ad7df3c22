"""Our data prepares the trainer that it is given to. ``compat/patches.py`` puts these around the trainers' methods."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import Trainer

from hf_packing.compat.collators import harms_labels, is_stock_collator
from hf_packing.compat.trainer import Loading, collator_with_columns_removed, is_users, kept_columns
from hf_packing.core import columns as c
from hf_packing.core.attributes import setting
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.executors.contents import Contents, contents_of
from hf_packing.stored.description import stage_rows_in
from hf_packing.training.batches.layout import Batch
from hf_packing.training.collators.rows import COLUMNS_READ
from hf_packing.training.isolation.patching.install import installation_of
from hf_packing.training.trainers.adapter import TrainerAdapter
from hf_packing.training.trainers.check import SelfCheck
from hf_packing.training.trainers.loading import contents_for, is_our_collator, uses_packed_collator
from hf_packing.training.trainers.overlap import refuse_overlap
from hf_packing.training.trainers.summary import PRECOMPUTED


def init_trainer(init: Callable[..., None], trainer: Trainer, /, *arguments: Any, **keywords: Any) -> None:
    init(trainer, *arguments, **keywords)
    held_out = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, Mapping) else [trainer.eval_dataset]
    for each in held_out:
        refuse_overlap(trainer, each)
    if any(_asks_for_preparing(trainer, contents_of(each)) for each in (trainer.train_dataset, *held_out)):
        TrainerAdapter(trainer)


def make_loader(make: Callable[..., Any], trainer: Trainer, /, *arguments: Any, **keywords: Any) -> Any:
    given = inspect.signature(make).bind(trainer, *arguments, **keywords).arguments
    loading = Loading.of(given)
    if given.get("description") == "Evaluation":  # and not a prediction
        refuse_overlap(trainer, loading.dataset)
    make_theirs, adapter = partial(make, trainer, *arguments, **keywords), getattr(trainer, "hf_packing_adapter", None)
    contents = contents_for(trainer, loading.dataset)
    if adapter is None and _asks_for_preparing(trainer, contents):
        adapter = TrainerAdapter(trainer)
    # Only its rows show what a generator or a class of the user's holds, and reading one early might use it up.
    is_opaque = is_stock_collator(trainer.data_collator) and not contents.columns
    check = partial(_refuse_our_rows, is_opaque and c.SEQ_LENGTHS in kept_columns(trainer))
    guard = collator_with_columns_removed(trainer, lambda collator: partial(check, collator))
    with setting(trainer, **guard if is_opaque else {}), setting(trainer.args, **_order_for(trainer, loading)):
        if adapter is None:
            return make_theirs()
        adapter.restore()
        return adapter.loading.loader(loading, contents, make_theirs)


def prepare_for_sft(prepare: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """``SFTTrainer`` would cut rows at its ``max_length`` or pack them again, and lose whatever lies beside the ids."""
    call = inspect.signature(prepare).bind(*arguments, **keywords)
    given = call.arguments
    contents = contents_of(given["dataset"])
    contents = contents if contents.columns else contents_of([next(iter(given["dataset"]), None)])  # as it has itself
    has_only_lengths = not contents.is_marked and c.LOSS_WEIGHTS not in contents.columns  # as TRL's own packs have
    if contents.has_buckets:
        return given["dataset"]
    if contents.needs_our_collator and (given["packing"] or not has_only_lengths):
        if given["packing"] and not contents.has_packs:
            raise SetupError("packing=True would lose the rows' loss_weights and images: use dataset.pack(max_length)")
        given["args"], given["packing"] = copy.copy(given["args"]), False
        given["args"].max_length = None
    return prepare(*call.args, **call.kwargs)


def precompute_reference(compute: Callable[..., Any], trainer: Trainer, model: Any, batch: Batch) -> Any:
    """This runs while the trainer is made, so only a model that was prepared before that can gain."""
    installation = installation_of(model)
    if installation is None:
        return compute(trainer, model, batch)
    installation.restore()  # TRL has put its own head in front

    def mean(model: Any, rows: Batch, **keywords: Any) -> Any:
        return compute(trainer, model, rows)[0].mean()

    with setting(installation.options, skips_unused=True):
        if not hasattr(trainer, PRECOMPUTED):
            check = SelfCheck(trainer, [installation], mean, model, batch, None)
            setattr(trainer, PRECOMPUTED, check.difference_from_plain() is None)
        with setting(installation.options, is_bypassed=not getattr(trainer, PRECOMPUTED)):
            return compute(trainer, model, batch)


def _order_for(trainer: Trainer, loading: Loading) -> dict[str, str]:
    """The default sampler would undo a mixture's schedule. Within a stage, the rows are in a random order already."""
    is_dataset = loading.is_training and isinstance(loading.dataset, Dataset)
    has_stages = is_dataset and len(stage_rows_in(loading.dataset.info.description or "")) > 1
    strategy = trainer.args.train_sampling_strategy if has_stages else "sequential"
    if strategy not in ("random", "sequential"):
        message = f"train_sampling_strategy={strategy!r} reorders this mixture, which undoes its schedule: leave it out"
        warnings.warn(message, stacklevel=2)
    return {"train_sampling_strategy": "sequential"} if strategy == "random" else {}


def _refuse_our_rows(reads_lengths: bool, collator: Callable[[list[Any]], Any], rows: list[Any]) -> Any:
    contents = contents_of(rows[:1])  # TRL's own packs have `seq_lengths` too, and its collator reads them
    if (contents.has_packs and not reads_lengths) or (contents.needs_our_collator and contents.is_marked):
        raise IsolationError(
            "this dataset gives rows of hf_packing, which the trainer could not see beforehand: pass "
            "data_collator=hp.PackedCollator(model), or give it the packs or buckets themselves"
        )
    return collator(rows)


def _asks_for_preparing(trainer: Trainer, contents: Contents) -> bool:
    collator = trainer.data_collator
    if uses_packed_collator(trainer) or (contents.is_ours and contents.is_marked):
        return True
    if is_our_collator(collator):
        return not contents.columns.isdisjoint(COLUMNS_READ - {c.ATTENTION_MASK})
    if not contents.is_ours:
        return c.ENCODED_WITH in contents.columns and harms_labels(collator, c.LABELS in contents.columns)
    # The columns may be the user's own. They are ours if nothing else would read them.
    if trainer.args.remove_unused_columns:
        return not (contents.columns & {c.SEQ_LENGTHS, c.LOSS_WEIGHTS}) <= set(kept_columns(trainer))
    return is_stock_collator(collator) and not is_users(trainer.compute_loss)
