"""What a collator must know about a model: its behaviour, its head, and the batch that it needs."""

import inspect
from dataclasses import dataclass

import torch
from transformers import MODEL_MAPPING, PreTrainedConfig, PreTrainedModel

from hf_packing.compat.transformers import (
    attention_implementation,
    passes_on_attention_arguments,
    with_default_attention,
)
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.isolation.behaviour import Behaviour, Method
from hf_packing.training.isolation.heads import head_for_whole_rows, is_classifier, is_masked_lm, shifts_labels
from hf_packing.training.isolation.install import installation_of
from hf_packing.training.isolation.masks import FULL, Windows, windows_of
from hf_packing.training.isolation.miniature import skeleton
from hf_packing.training.isolation.parts import (
    ModelOrConfig,
    config_of,
    first_position,
    path_to_backbone,
    text_config_of,
    unwrap,
)
from hf_packing.training.isolation.table import behaviour_of


@dataclass(frozen=True)
class Architecture:
    """What a collator must know about one model."""

    causal: bool
    encoder_decoder: bool = False
    #: The loss predicts each label from the token before it.
    shifts_labels: bool = False
    #: "flash" takes ``cu_seq_lens``, "positions" needs only ``position_ids``, and "mask" needs a mask as well.
    #: "rows" is for a classifier, whose head needs a row for each example.
    isolation: str = "mask"
    position_start: int = 0
    windows: Windows = ((FULL, None),)
    takes_token_types: bool = False
    dtype: torch.dtype = torch.float32
    #: The batch is right only in a prepared model.
    needs_preparing: bool = False
    is_masked_lm: bool = False


def architecture_of(given: ModelOrConfig) -> Architecture:
    """Raises ``IsolationError`` for a model whose examples cannot be kept apart."""
    model, config = unwrap(given), text_config_of(given)
    if not isinstance(model, PreTrainedModel):
        model = _without_weights(config_of(given))
    installation = installation_of(model)
    behaviour = installation.behaviour if installation else checked_behaviour(model, given)
    dtype = getattr(unwrap(given), "dtype", None) or torch.float32
    takes_token_types = "token_type_ids" in inspect.signature(type(path_to_backbone(model)[-1]).forward).parameters
    if is_classifier(given):
        if behaviour.method == Method.UNPADDED and not isinstance(unwrap(given), PreTrainedModel):
            raise _needs_the_model(config)
        is_disturbed = behaviour.method == Method.UNPADDED
        return Architecture(
            behaviour.causal, isolation="rows", takes_token_types=takes_token_types, needs_preparing=is_disturbed
        )
    if config.is_encoder_decoder:
        return Architecture(causal=False, encoder_decoder=True, dtype=dtype, needs_preparing=True)

    backbone, attention = path_to_backbone(model)[-1], attention_implementation(config, config_of(given))
    if "flash" in attention:
        is_enough = behaviour.unprepared is not None and passes_on_attention_arguments(type(backbone))
        isolation = "flash" if behaviour.method == Method.LAYERS or not installation else "positions"
        is_enough = is_enough and isolation == "flash"
    elif behaviour.unprepared == "mask" and not installation:
        isolation, is_enough = "mask", attention in ("sdpa", "eager")
    else:
        isolation, is_enough = "positions", behaviour.unprepared == "positions"
    if not is_enough and not isinstance(unwrap(given), PreTrainedModel):
        raise _needs_the_model(config)
    return Architecture(
        causal=behaviour.causal,
        shifts_labels=shifts_labels(given, behaviour.causal),
        isolation=isolation,
        position_start=first_position(config, behaviour.counts_from_padding),
        windows=windows_of(config, behaviour.causal) if isolation == "mask" else ((FULL, None),),
        takes_token_types=takes_token_types,
        dtype=dtype,
        needs_preparing=not is_enough,
        is_masked_lm=not behaviour.causal and is_masked_lm(given),
    )


def _needs_the_model(config: PreTrainedConfig) -> IsolationError:
    return IsolationError(
        f"a {config.model_type} model keeps the examples of a pack apart only once it is prepared. Pass the model "
        "itself, not its config, or use dataset.bucket(...) with PaddingCollator"
    )


def checked_behaviour(model: PreTrainedModel, given: ModelOrConfig) -> Behaviour:
    """Raises ``IsolationError``, with the way out, for a model whose examples cannot be kept apart."""
    try:
        head = head_for_whole_rows(given)
        if head is not None:
            raise IsolationError(f"{head} gives one output for each row, not for each example")
        return behaviour_of(model.base_model if is_classifier(model) else model)
    except (IsolationError, SetupError) as error:
        raise IsolationError(
            f"the examples of a pack cannot be kept apart in this {model.config.model_type} model: {error}. "
            "Use dataset.bucket(...) with PaddingCollator instead"
        ) from error


def refuse_virtual_tokens(model: torch.nn.Module) -> None:
    for module in model.modules():
        if any(config.is_prompt_learning for config in getattr(module, "peft_config", {}).values()):
            raise IsolationError(
                "prompt and prefix tuning put their tokens before the row, so only the first example of a pack would "
                "get them. Use dataset.bucket(...) with PaddingCollator instead"
            )


def _without_weights(config: PreTrainedConfig) -> PreTrainedModel:
    if type(config) not in MODEL_MAPPING:
        raise SetupError(f"transformers has no model for a {type(config).__name__}: pass the model itself")
    found = MODEL_MAPPING[type(config)]
    return skeleton(with_default_attention(config), found[0] if isinstance(found, tuple | list) else found)
