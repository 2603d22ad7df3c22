"""What ``prepare`` will do to a trainer, in one line."""

import torch
from transformers import Trainer

from hf_packing.compat.trainer import skips_compute_loss, trl_base
from hf_packing.training.isolation.behaviour import Sharing
from hf_packing.training.isolation.model_parts import config_of, is_classifier, unwrap
from hf_packing.training.isolation.patching.install import installation_of
from hf_packing.training.steps.step import Steps, keeps_batches
from hf_packing.training.trainers.models import Models

#: On a trainer whose reference model was prepared before it was precomputed: whether the savings held there.
PRECOMPUTED = "hf_packing_precomputed"


def summary(trainer: Trainer, steps: Steps, models: Models) -> str:
    reason, limit = steps.why_not(), "the trainer's largest batch"
    limit = limit if steps.max_tokens is None else f"{steps.max_tokens:,} tokens"
    parts = [
        keeps_batches(reason, steps.max_tokens) if reason else f"each step is divided into passes of at most {limit}"
    ]
    with models.saving(True):
        parts.append(_savings(trainer, models))
    refused = [model for model, refusal in models.refusals.items() if refusal and model is not unwrap(trainer.model)]
    parts += [f"its other {config_of(model).model_type} model runs as before" for model in refused]
    if getattr(trainer, "precompute_ref_logps", False) and not hasattr(trainer, PRECOMPUTED):
        parts.append("the reference was precomputed in full: call hp.prepare on that model before you make the trainer")
    if any(trl_base(trainer, name) for name in ("ORPOTrainer", "CPOTrainer")):
        parts.append("the logged logits/* will differ, since they are means over the padding too")
    if trainer.args.neftune_noise_alpha or _has_dropout(trainer.model):
        parts.append("dropout and other noise are drawn anew, so the results are those of another seed")
    return "; ".join(parts)


def _has_dropout(model: torch.nn.Module) -> bool:
    rates = (
        each.p if isinstance(each, torch.nn.Dropout) else getattr(each, "attention_dropout", 0)
        for each in model.modules()
    )
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _savings(trainer: Trainer, models: Models) -> str:
    policy, kind = installation_of(trainer.model), config_of(trainer.model).model_type
    if policy is None or not models.may_save:
        return "its model runs as before"
    if skips_compute_loss(trainer):
        return "padded rows run as before, since its training_step never calls compute_loss, and may read the padding"
    if policy.calls is not None and policy.calls.triage.takes_trees():
        is_off = policy.options.sharing == Sharing.NEVER
        return f"padding is skipped, and shared prefixes are {'not, as asked' if is_off else 'computed once'}"
    padding = (
        "padding is skipped" if is_classifier(trainer.model) and policy.calls else "padded rows keep their padding"
    )
    why = "its attention implementation" if policy.behaviour.shares_prefixes else f"a {kind} model"
    return f"{padding}, and no prefix is shared, since {why} does not allow it"
