"""Preparing one model, or saying why its examples cannot be kept apart."""

import torch
from transformers import MODEL_MAPPING, PreTrainedConfig, PreTrainedModel

from hf_packing.compat.transformers import with_default_attention
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.isolation.behaviour import Behaviour
from hf_packing.training.isolation.model_parts import ModelOrConfig, head_for_whole_rows, is_classifier, unwrap
from hf_packing.training.isolation.patching.install import Installation, installation_of
from hf_packing.training.isolation.probing.miniature import skeleton
from hf_packing.training.isolation.probing.table import behaviour_of

_USE_BUCKETS = "Use dataset.bucket(...) with PaddingCollator instead"


def prepare_model(model: torch.nn.Module) -> Installation:
    """It is safe to repeat. Raises ``IsolationError``."""
    inner = unwrap(model)
    if not isinstance(inner, PreTrainedModel):
        raise SetupError(f"expected a transformers model, got {type(model).__name__}")
    adapters = [config for module in model.modules() for config in getattr(module, "peft_config", {}).values()]
    if any(config.is_prompt_learning for config in adapters):
        raise IsolationError(
            "prompt and prefix tuning put their tokens before the row, so only the first example of a pack would "
            f"get them. {_USE_BUCKETS}"
        )
    installation = installation_of(inner) or Installation(inner, checked_behaviour(inner, inner))
    installation.restore()
    return installation


def checked_behaviour(model: PreTrainedModel, given: ModelOrConfig) -> Behaviour:
    try:
        head = head_for_whole_rows(given)
        if head is not None:
            raise IsolationError(f"{head} gives one output for each row, not for each example")
        return behaviour_of(model.base_model if is_classifier(model) else model)
    except (IsolationError, SetupError) as error:
        raise IsolationError(
            f"the examples of a pack cannot be kept apart in this {model.config.model_type} model: {error}. "
            f"{_USE_BUCKETS}"
        ) from error


def without_weights(config: PreTrainedConfig) -> PreTrainedModel:
    if type(config) not in MODEL_MAPPING:
        raise SetupError(f"transformers has no model for a {type(config).__name__}: pass the model itself")
    found = MODEL_MAPPING[type(config)]
    return skeleton(with_default_attention(config), found[0] if isinstance(found, tuple | list) else found)
