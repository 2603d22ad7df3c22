"""The trainers whose losses are known: what their batches hold, what they average, and what couples their rows."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from hf_packing.compat.trainer import LOSS_METHODS, has_own_method, trl_base, trl_has_fused_head
from hf_packing.compat.transformers import has_own_loss_function
from hf_packing.core import columns as c
from hf_packing.training.isolation.model_parts import config_of, is_classifier, own_class, unwrap
from hf_packing.training.isolation.patching.install import installation_of
from hf_packing.training.steps.units import Columns, Indivisible, Side

_IDS = Side(c.INPUT_IDS, c.ATTENTION_MASK, (c.POSITION_IDS, c.TOKEN_TYPE_IDS))
_TOKENS = Columns((_IDS._replace(others=(*_IDS.others, c.LABELS, c.LOSS_WEIGHTS)),))
_CLASSES = Columns((_IDS,), (c.LABELS,))
_TARGETS = Columns((_IDS, Side(c.LABELS, None, ("decoder_input_ids", "decoder_attention_mask", c.LOSS_WEIGHTS))))
_ANSWERS = (_IDS._replace(others=("completion_mask",)),)
_OF_COMPLETIONS = ("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps", "tool_mask")
_SAMPLES = Columns(
    (Side("prompt_ids", "prompt_mask", is_prompt=True), Side("completion_ids", "completion_mask", _OF_COMPLETIONS)),
    ("advantages", "old_logps"),
)
_DPO_TERMS = {"sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero"}
_DPO_TERMS |= {"apo_down", "discopop", "sigmoid_norm", "udpo"}
#: The libraries whose ``forward`` gives the head's cross-entropy, or passes a call on.
_STOCK_FORWARDS = ("transformers.", "liger_kernel.", "peft.", "accelerate.", "torch.", "trl.", "hf_packing.")


class Mean(Enum):
    """What a batch's loss is the mean over."""

    #: Or their sum over the labels of the whole step, if it is given that number.
    LABELS = auto()
    UNITS = auto()
    #: It is a sum over the ``num_items_in_batch`` that the batch itself holds.
    GENERATED_TOKENS = auto()


class Reduction(NamedTuple):
    """Of a mean over labels. ``Trainer``'s own guesses at these are wrong for some models, such as GPT-2."""

    shifts_labels: bool
    #: If it is given the items of the whole step, it divides by those.
    follows_step_items: bool


class Loss(NamedTuple):
    columns: Columns
    mean: Mean
    #: TRL computes its loss and its metrics from a few numbers for each token, which the model gives.
    is_outside_model: bool = True


def loss_of(trainer: Trainer) -> Loss:
    """Raises ``Indivisible`` unless the loss is known to be a sum of terms that each read one unit."""
    known = next((base for name in _KNOWN if (base := trl_base(trainer, name)) and trl_has_fused_head()), Trainer)
    if own := next((name for name in LOSS_METHODS if has_own_method(trainer, known, name)), None):
        raise Indivisible(f"{type(trainer).__name__} has a {own} of its own, which may read a whole batch")
    if trainer.compute_loss_func is not None:
        raise Indivisible("compute_loss_func may read a whole batch")
    config = config_of(trainer.model).get_text_config()
    if getattr(trainer, "aux_loss_enabled", False) or getattr(config, "output_router_logits", False):
        raise Indivisible("the router's auxiliary loss couples the rows of a batch")
    return _KNOWN.get(known.__name__, _of_the_head)(trainer)


def _of_the_head(trainer: Any) -> Loss:
    model, config = unwrap(trainer.model), config_of(trainer.model)
    if not all(name.startswith(_STOCK_FORWARDS) for name in _forwards(trainer.model)) or has_own_loss_function(model):
        raise Indivisible("the model has a forward or a loss of its own, which may read a whole batch")
    if any("z_loss" in name and value for name, value in vars(config.get_text_config()).items()):
        raise Indivisible("the model's z-loss couples the rows of a batch")
    if is_classifier(model) and config.is_encoder_decoder:
        raise Indivisible("this classifier needs equally many end tokens in the rows of a batch")
    columns = _CLASSES if is_classifier(model) else _TARGETS if config.is_encoder_decoder else _TOKENS
    return Loss(columns, Mean.LABELS, is_outside_model=False)


def _forwards(model: torch.nn.Module) -> Iterator[str]:
    """Where each ``forward`` is defined that a call goes through, down to the head's. One may be set on the model."""
    inner, installation = unwrap(model), installation_of(model)
    for module in (each for each in model.modules() if inner in each.modules()):
        yield own_class(type(module)).forward.__module__  # type: ignore[attr-defined]
        if module is inner:
            break
    if installation is not None and (earlier := installation.interceptors[0].previous) is not None:
        yield str(getattr(earlier, "__module__", ""))


def _sft(trainer: Any) -> Loss:
    if trainer.label_smoother is not None:
        raise Indivisible("SFTTrainer's label smoothing runs the model twice on each batch")
    return Loss(_TOKENS, Mean.LABELS)


def _dpo(trainer: Any) -> Loss:
    if others := [name for name in trainer.loss_types if name not in _DPO_TERMS]:
        raise Indivisible(f"the loss {others[0]!r} couples the rows of a batch")
    return Loss(Columns(_ANSWERS, ("ref_chosen_logps", "ref_rejected_logps"), rows=2), Mean.UNITS)


def _kto(trainer: Any) -> Loss:
    if trainer.calculate_KL:
        raise Indivisible("KTO's KL term couples the rows of a batch")
    return Loss(Columns(_ANSWERS, ("label", "ref_logps")), Mean.UNITS)


def _grpo(trainer: Any) -> Loss:
    if trainer.top_entropy_quantile < 1:
        raise Indivisible("top_entropy_quantile couples the rows of a batch")
    if getattr(trainer, "entropy_coef", 0) or getattr(trainer, "use_adaptive_entropy", False):
        raise Indivisible("the entropy bonus couples the rows of a batch")
    if trainer.loss_type in ("dapo", "cispo", "vespo"):
        return Loss(_SAMPLES, Mean.GENERATED_TOKENS)
    if trainer.loss_type in ("grpo", "dr_grpo", "sapo", "luspo"):
        return Loss(_SAMPLES, Mean.UNITS)
    raise Indivisible(f"the loss {trainer.loss_type!r} couples the rows of a batch")


_KNOWN: dict[str, Callable[[Any], Loss]] = {
    "SFTTrainer": _sft,
    "DPOTrainer": _dpo,
    "KTOTrainer": _kto,
    "RewardTrainer": lambda trainer: Loss(Columns((_IDS,), ("margin",), rows=2), Mean.UNITS),
    "GRPOTrainer": _grpo,
    "RLOOTrainer": lambda trainer: Loss(_SAMPLES, Mean.UNITS),
}
