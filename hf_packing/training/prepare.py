"""``prepare``: teach a model, in place, to keep the examples of a pack apart and to compute only what they need."""

from contextlib import nullcontext
from dataclasses import replace
from typing import TypeVar

import torch
from transformers import PreTrainedModel, Trainer

from hf_packing.compat.trainer import introduce_collators, undo_overrides
from hf_packing.core.errors import SetupError
from hf_packing.training.isolation.architecture import checked_behaviour, refuse_virtual_tokens
from hf_packing.training.isolation.install import Installation, install, installation_of, uninstall
from hf_packing.training.isolation.parts import unwrap
from hf_packing.training.trainers import adapt, trl

_Target = TypeVar("_Target", bound="torch.nn.Module | Trainer")


def prepare(target: _Target, *, share_prefixes: bool | None = None) -> _Target:
    """Have a model, or a trainer's models, compute only what each example needs. Returns ``target``, changed in place.

    Each example of a pack runs as it would alone, and a prefix that several share is computed once. A batch counts as
    packs if its ``position_ids`` restart. A trainer's models also skip padding, and the output layer skips positions
    that are not trained. ``generate`` and ``save_pretrained`` work as before.

    ``Trainer`` and ``SFTTrainer`` also get loaders that use each example once on any number of ranks, pack each epoch
    afresh, resume a stream exactly, and give one result for each example in evaluation.

    It is safe to repeat, and ``PackedCollator(model)`` calls it. Raises ``IsolationError`` for a model whose examples
    cannot be kept apart.

    Args:
        share_prefixes: True shares even where that saves little, or where the copies would get different dropout.
            False never shares. None keeps an earlier choice; at first, that is to share where it pays and is exact.
    """
    if share_prefixes not in (None, True, False):
        raise SetupError(f"share_prefixes must be True, False or None, got {share_prefixes!r}")
    introduce_collators()
    if isinstance(target, Trainer):
        _prepare_trainer(target, share_prefixes)
    else:
        prepare_model(target, share_prefixes).options.shares_padded = True
    return target


def unprepare(target: _Target) -> _Target:
    """Undo ``prepare``. Returns ``target``."""
    if isinstance(target, Trainer):
        undo_overrides(target)
    for model in adapt.models_of(target) if isinstance(target, Trainer) else [target]:
        uninstall(_transformers_model(model))
    return target


def prepare_model(model: torch.nn.Module, share_prefixes: bool | None = None) -> Installation:
    inner = _transformers_model(model)
    refuse_virtual_tokens(model)
    installation = installation_of(inner)
    behaviour = installation.behaviour if installation else checked_behaviour(inner, inner)
    if share_prefixes and not behaviour.shares_prefixes:
        raise SetupError(f"this {inner.config.model_type} model gives other outputs if its prefixes are shared")
    installation = installation or install(inner, behaviour)
    if share_prefixes is not None:
        installation.options.share_prefixes = bool(share_prefixes)
    return installation


def _prepare_trainer(trainer: Trainer, share_prefixes: bool | None) -> None:
    adapt.refuse_lost_weights(trainer)
    release = trl.untested_release(trainer)
    for model in adapt.models_of(trainer):
        inner, installation = _transformers_model(model), prepare_model(model, share_prefixes)
        # TRL puts a `forward` of its own on the model, and ours must come before that.
        uninstall(inner)
        try:
            with trl.same_outputs_after(inner, release) if release else nullcontext():
                options = replace(installation.options, skip_padding=True, sums_log_probs=trl.sums_log_probs(trainer))
                install(inner, installation.behaviour, options)
        except SetupError:
            uninstall(inner)
            install(inner, installation.behaviour, installation.options)
            raise
    undo_overrides(trainer)
    adapt.ask_only_for_the_loss(trainer)
    if trl.is_sft(trainer) or not trl.is_from_trl(trainer):  # TRL's other trainers have rows of their own kinds
        from hf_packing.training.trainers.run import attach  # it needs accelerate, which a model alone does not

        attach(trainer)


def enable_packed_pairs(model: torch.nn.Module) -> torch.nn.Module:
    """``prepare``, for an encoder-decoder model only."""
    inner = unwrap(model)
    if not isinstance(inner, PreTrainedModel) or not inner.config.is_encoder_decoder:
        raise SetupError("packed pairs need the encoder-decoder model itself, not a config or another kind of model")
    return prepare(model)


def _transformers_model(model: torch.nn.Module) -> PreTrainedModel:
    inner = unwrap(model)
    if not isinstance(inner, PreTrainedModel):
        raise SetupError(f"expected a transformers model, got {type(model).__name__}")
    return inner
