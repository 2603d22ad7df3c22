"""``prepare``: teach a model, in place, to keep the examples of a pack apart and to compute only what they need."""

from typing import TypeVar

import torch
from transformers import PreTrainedModel

from hf_packing.core.errors import SetupError
from hf_packing.training.isolation.architecture import checked_behaviour, refuse_virtual_tokens
from hf_packing.training.isolation.install import install, installation_of, uninstall
from hf_packing.training.isolation.parts import unwrap

_Model = TypeVar("_Model", bound=torch.nn.Module)


def prepare(model: _Model) -> _Model:
    """Make each example of a pack run as it would alone, at its own cost. Returns ``model``, changed in place.

    A batch counts as packs if its ``position_ids`` restart. Other batches, ``generate`` and ``save_pretrained`` work
    as before. It is safe to repeat, and ``PackedCollator(model)`` calls it. Raises ``IsolationError`` for a model
    whose examples cannot be kept apart.
    """
    inner = _transformers_model(model)
    refuse_virtual_tokens(model)
    if installation_of(inner) is None:
        install(inner, checked_behaviour(inner))
    return model


def unprepare(model: _Model) -> _Model:
    """Undo ``prepare``. Returns ``model``."""
    uninstall(_transformers_model(model))
    return model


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
