"""Running a user's model for a comparison, and leaving it as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from hf_packing.training.collators.rows import Row
from hf_packing.training.isolation.parts import config_of, text_config_of, unwrap

FLOAT32_TOLERANCE = 1e-4
_TF32_TOLERANCE = 1e-2
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout inside. Each module's mode and the random state are restored after."""
    modes = [(module, module.training) for module in model.modules()]
    device = unwrap(model).device
    on_accelerator = device.type not in ("cpu", "meta")
    with torch.random.fork_rng([device] * on_accelerator, device_type=device.type if on_accelerator else "cuda"):
        model.eval()
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training


@contextmanager
def cache_off(model: torch.nn.Module) -> Iterator[None]:
    """As in training. It is set in the config, since a user's ``forward`` may not take the argument."""
    configs = [config for config in (config_of(model), text_config_of(model)) if getattr(config, "use_cache", False)]
    try:
        for config in configs:
            config.use_cache = False
        yield
    finally:
        for config in configs:
            config.use_cache = True


def outputs_of(model: torch.nn.Module, batch: Row) -> torch.Tensor:
    """The logits, or the hidden states of a model without a head."""
    device = unwrap(model).device

    def moved(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: moved(item) for name, item in value.items()}
        return value.to(device) if torch.is_tensor(value) else value

    outputs = model(**moved(batch))
    if torch.is_tensor(outputs):
        return outputs
    if not isinstance(outputs, Mapping):
        return next(output for output in outputs if torch.is_tensor(output) and output.ndim)
    return outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))


def error_of(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The root-mean-square error over the spread of what was expected."""
    found, expected = found.detach().float(), expected.detach().float()
    masked = (found == expected) & (expected.abs() > 1e30)  # some heads rule tokens out with the least number
    found, expected = found[~masked], expected[~masked]
    spread = expected.std() if expected.numel() > 2 else expected.abs().max()
    return float(((found - expected).square().mean().sqrt() / spread.clamp(min=1e-12)).nan_to_num(float("inf")))


def tolerance_of(model: torch.nn.Module) -> float:
    """The error that rounding alone can give."""
    device = model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype
    return _TOLERANCES.get(dtype, _TF32_TOLERANCE if rounds_float32(device) else FLOAT32_TOLERANCE)


def influence_tolerance(tolerance: float) -> float:
    """For two runs of the same shapes. Their rounding is nearly the same too, so this can be stricter."""
    return max(tolerance / 20, FLOAT32_TOLERANCE)


def rounds_float32(device: str) -> bool:
    """Whether products of float32 matrices are made in TF32 or less."""
    matmul = torch.backends.cuda.matmul if device == "cuda" else getattr(torch.backends.mkldnn, "matmul", None)
    # Once `fp32_precision` has been set, the older getters raise.
    precision = getattr(matmul, "fp32_precision", None)
    if precision is None:
        return device == "cuda" and bool(torch.backends.cuda.matmul.allow_tf32)
    return precision in (("tf32",) if device == "cuda" else ("bf16",))
