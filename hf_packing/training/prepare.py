"""``prepare``: teach a model or a trainer, in place, to keep examples apart and to compute only what they need."""

import warnings
from typing import TypeVar

import torch
from transformers import PreTrainedModel, Trainer

from hf_packing.core.errors import SetupError, check_optional_int
from hf_packing.training.isolation.behaviour import Sharing
from hf_packing.training.isolation.model_parts import unwrap
from hf_packing.training.isolation.patching.install import Installation, installation_of, uninstall
from hf_packing.training.isolation.prepare import prepare_model

_Target = TypeVar("_Target", bound="torch.nn.Module | Trainer")


def prepare(target: _Target, max_tokens: int | None = None, *, share_prefixes: bool | None = None) -> _Target:
    """Have a model, or a trainer, compute only what each example needs. Returns ``target``, changed in place.

    Each example of a pack runs as it would alone, and a prefix that several share is computed once. A trainer keeps its
    steps and their losses, and divides each step's examples afresh over passes and ranks. Its models skip padding, and
    the output layer skips positions that are not trained. It says in one line what it will do, and checks that on its
    first batch. Its ``eval_loss`` becomes the mean over all items, and not over batches. ``generate`` and
    ``save_pretrained`` work as before.

    A trainer that is given packs, buckets, weights, images or a stream of this library is prepared without this call,
    as is the model of a ``PackedCollator``. It is safe to repeat, and None keeps an earlier choice. Raises
    ``IsolationError`` for a model whose examples cannot be kept apart, unless it is that of a trainer on padded rows.

    Args:
        max_tokens: For a trainer, the most tokens that one pass with gradients computes. At first, that is as many as
            the step's largest batch has with its padding.
        share_prefixes: True shares even where that saves little, and False never. At first it shares where that pays.
    """
    if share_prefixes not in (None, True, False):
        raise SetupError(f"share_prefixes must be True, False or None, got {share_prefixes!r}")
    max_tokens = check_optional_int("max_tokens", max_tokens)
    if isinstance(target, Trainer):
        _prepare_trainer(target, max_tokens, share_prefixes)
    elif max_tokens is not None:
        raise SetupError(
            "max_tokens divides a trainer's steps: pass the trainer, or use hp.StepLoader in your own loop"
        )
    else:
        _choose_sharing(prepare_model(target), share_prefixes)
    return target


def unprepare(target: _Target) -> _Target:
    """Undo ``prepare``. Returns ``target``. Data of this library prepares a trainer again when it is next loaded."""
    if hasattr(target, "hf_packing_adapter"):
        target.hf_packing_adapter.remove()
    uninstall(target.model if isinstance(target, Trainer) else target)
    return target


def _prepare_trainer(trainer: Trainer, max_tokens: int | None, share_prefixes: bool | None) -> None:
    from hf_packing.training.trainers.adapter import TrainerAdapter  # it needs accelerate, which a model does not

    if not isinstance(unwrap(trainer.model), PreTrainedModel):
        raise SetupError(f"expected a transformers model, got {type(trainer.model).__name__}")
    adapter: TrainerAdapter = getattr(trainer, "hf_packing_adapter", None) or TrainerAdapter(trainer)
    adapter.restore()
    adapter.models.prepare(is_needed=False)
    for refusal in filter(None, adapter.models.refusals.values()):
        warnings.warn(f"a model of this trainer saves nothing, and runs as before: {refusal}", stacklevel=3)
    for installation in adapter.models.installations:
        if installation is installation_of(trainer.model) or installation.behaviour.shares_prefixes:
            _choose_sharing(installation, share_prefixes)
    adapter.steps.max_tokens = max_tokens or adapter.steps.max_tokens
    adapter.describe()


def _choose_sharing(installation: Installation, share_prefixes: bool | None) -> None:
    if share_prefixes and not installation.behaviour.shares_prefixes:
        raise SetupError("this model gives other outputs if its prefixes are shared")
    options = installation.options
    usual = Sharing.IN_ANY_BATCH if options.sharing == Sharing.IN_PACKS else options.sharing
    options.sharing = {None: usual, True: Sharing.ALWAYS, False: Sharing.NEVER}[share_prefixes]
