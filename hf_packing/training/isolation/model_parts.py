"""Finding the parts of a model, and the kind of its head."""

from typing import TypeAlias

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_packing.core.errors import SetupError

ModelOrConfig: TypeAlias = "torch.nn.Module | PreTrainedConfig"

_ONE_OUTPUT_PER_ROW = ("MultipleChoice", "QuestionAnswering", "NextSentence", "ForPreTraining")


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


def is_whole(weight: torch.Tensor) -> bool:
    """Whether this process holds all of it."""
    is_sharded = not weight.numel() or type(weight).__name__ in ("DTensor", "FlatParameter")
    return not weight.is_meta and not is_sharded


def has_peers() -> bool:
    distributed = torch.distributed
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)


def is_classifier(given: ModelOrConfig) -> bool:
    """Whether it gives one class, or one score, for an example."""
    return any("SequenceClassification" in name for name in _names(given))


def is_masked_lm(given: ModelOrConfig) -> bool:
    has_the_head = not set(_names(given)).isdisjoint(MODEL_FOR_MASKED_LM_MAPPING_NAMES.values())
    return has_the_head and not config_of(given).is_encoder_decoder


def shifts_labels(given: ModelOrConfig, causal: bool) -> bool:
    """Whether its loss predicts each label from the token before."""
    return causal and not any("Classification" in name for name in _names(given))


def head_for_whole_rows(given: ModelOrConfig) -> str | None:
    """The name of a head whose outputs cannot be had for each example of a pack."""
    return next((name for name in _names(given) if any(task in name for task in _ONE_OUTPUT_PER_ROW)), None)


def _names(given: ModelOrConfig) -> list[str]:
    """Those of the model's class and its bases, or those that a config gives."""
    model = unwrap(given)
    if isinstance(model, PreTrainedModel):
        return [base.__name__ for base in type(model).__mro__]
    return list(config_of(given).architectures or ())
