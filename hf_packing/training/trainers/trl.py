"""What is known of TRL's trainers, and a trial for releases that have not been tested."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel, Trainer

from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.training.isolation.running import cache_off, error_of, evaluating, tolerance_of

TESTED_RELEASES = ("1.20",)


def untested_release(trainer: Trainer) -> str | None:
    if not is_from_trl(trainer):
        return None
    version: str = sys.modules["trl"].__version__
    return None if ".".join(version.split(".")[:2]) in TESTED_RELEASES else version


def is_sft(trainer: Trainer) -> bool:
    return any(base.__name__ == "SFTTrainer" for base in type(trainer).__mro__)


def is_from_trl(trainer: Trainer) -> bool:
    return any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)


def sums_log_probs(trainer: Trainer) -> bool:
    """Whether it is known that its loss is the plain sum of the tokens' log-probabilities, over their number."""
    return is_sft(trainer) and untested_release(trainer) is None and trainer.args.loss_type == "nll"


@contextmanager
def same_outputs_after(model: PreTrainedModel, release: str) -> Iterator[None]:
    """Runs a small batch as TRL does, before and after the block. Raises ``SetupError`` if anything differs."""
    refusal = f"TRL {release} has not been tested with hp.prepare (these have: {', '.join(TESTED_RELEASES)}), and"
    try:
        before = _outputs(model)
        yield
        after = _outputs(model)
    except (TypeError, AttributeError, RuntimeError, IndexError) as error:
        raise SetupError(f"{refusal} a trial of it failed: {error!r}") from error
    for name, expected in before.items():
        if name not in after or after[name].shape != expected.shape or _differs(after[name], expected, model):
            raise SetupError(f"{refusal} in a trial its {name} changed")


def _differs(found: torch.Tensor, expected: torch.Tensor, model: PreTrainedModel) -> bool:
    return not torch.equal(found, expected) and error_of(found, expected) > tolerance_of(model)


def _outputs(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    ids = torch.tensor([[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 12, 13, 13]], device=model.device)
    real = torch.tensor([[True] * 7, [True] * 6 + [False]], device=model.device)
    batch = {c.INPUT_IDS: ids, c.ATTENTION_MASK: real.long()}
    if model.can_generate():
        batch |= {c.LABELS: ids.masked_fill(~real | (ids < 9), c.IGNORE), "fused_lm_head": True}
    with evaluating(model), cache_off(model), torch.no_grad():
        tensors = {name: value for name, value in model(**batch).items() if torch.is_tensor(value)}
    return {name: value[real] if value.shape[:2] == real.shape else value for name, value in tensors.items()}
