"""Finding the parts of a model."""

from typing import TypeAlias

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_packing.core.errors import SetupError

ModelOrConfig: TypeAlias = "torch.nn.Module | PreTrainedConfig"


def unwrap(model: ModelOrConfig) -> ModelOrConfig:
    """The transformers model inside DDP, ``torch.compile`` or PEFT."""
    inside = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((module for module in inside if isinstance(module, PreTrainedModel)), model)


def config_of(model: ModelOrConfig) -> PreTrainedConfig:
    config = getattr(unwrap(model), "config", model)
    if not isinstance(config, PreTrainedConfig):
        raise SetupError(f"expected a transformers model or its config, got {type(model).__name__}")
    return config


def text_config_of(model: ModelOrConfig) -> PreTrainedConfig:
    config = config_of(model)
    return config if config.is_encoder_decoder else config.get_text_config()


def path_to_backbone(model: PreTrainedModel) -> list[PreTrainedModel]:
    """The model, then each model nested in it that holds the token embeddings. The last is the backbone."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        return list(dict.fromkeys([model, model.base_model]))
    path = [model]
    for module in model.modules():  # parents come before their children
        inside = isinstance(module, PreTrainedModel) and module is not model and module in path[-1].modules()
        if inside and embeddings in module.modules():
            path.append(module)
    return path


def first_position(config: PreTrainedConfig, counts_from_padding: bool) -> int:
    return (getattr(config, "pad_token_id", None) or 0) + 1 if counts_from_padding else 0


def own_class(module_class: type) -> type:
    """FSDP puts a subclass in its place."""
    return next(base for base in module_class.__mro__ if not base.__module__.startswith("torch.distributed"))
