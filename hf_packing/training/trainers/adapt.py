"""Preparing a trainer's models. Its own batches and its own loss stay as they are."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from hf_packing.compat.trainer import hooks_of, override
from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.attention import declined
from hf_packing.training.isolation.losses import LOSS_ONLY
from hf_packing.training.isolation.sharing import is_padding_only


def models_of(trainer: Trainer) -> list[torch.nn.Module]:
    """The policy, and the reference model of TRL's trainers."""
    if trainer.model_init is not None:
        raise SetupError("this trainer makes a new model for each run: call hp.prepare on it inside model_init")
    return [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]


def refuse_lost_weights(trainer: Trainer) -> None:
    names = getattr(trainer.train_dataset, "column_names", None) or ()
    if c.LOSS_WEIGHTS in names and hooks_of(trainer) is None:
        raise SetupError(
            f"{type(trainer.data_collator).__name__} would lose the dataset's loss_weights: "
            "pass data_collator=hp.PackedCollator(model), or remove the column"
        )


def ask_only_for_the_loss(trainer: Trainer) -> None:
    """Only ``Trainer``'s own step is known not to look at the logits. TRL's ask for what they need by themselves."""
    if type(trainer).compute_loss is Trainer.compute_loss and "compute_loss" not in vars(trainer):
        override(trainer, "compute_loss", partial(_compute_loss, trainer))


def _compute_loss(
    trainer: Trainer,
    compute_loss: Callable[..., Any],
    model: torch.nn.Module,
    inputs: Batch,
    return_outputs: bool = False,
    **options: Any,
) -> Any:
    has_own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
    # With a wrapper of the user's around it, the prepared model might not be what gets the argument.
    is_known = isinstance(trainer.model, PreTrainedModel) or hasattr(trainer.model, "peft_config")
    if is_known and not return_outputs and not has_own_loss:
        inputs = {**inputs, LOSS_ONLY: True}
    # For a loss of its own, the trainer takes the labels away before the model can see what they train.
    mask = inputs.get(c.ATTENTION_MASK) if has_own_loss else None
    reads_padding = getattr(mask, "ndim", 0) == 2 and not is_padding_only(mask != 0, inputs.get(c.LABELS))
    with declined() if reads_padding else nullcontext():
        return compute_loss(model, inputs, return_outputs, **options)
