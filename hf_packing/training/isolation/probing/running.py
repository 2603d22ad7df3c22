"""Running a user's model for a comparison, and leaving it as it was."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from hf_packing.core.attributes import setting_all
from hf_packing.training.batches.layout import Row
from hf_packing.training.isolation.model_parts import config_of, is_whole, text_config_of, unwrap

FLOAT32_TOLERANCE = 1e-4
_TF32_TOLERANCE = 1e-2
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}


def same_random_state(device: torch.device) -> AbstractContextManager[None]:
    on_accelerator = device.type not in ("cpu", "meta")
    forked: AbstractContextManager[None] = torch.random.fork_rng(
        [device] * on_accelerator, device_type=device.type if on_accelerator else "cuda"
    )
    return forked


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout inside. Each module's mode and the random state are restored after."""
    device = next(model.parameters()).device
    with same_random_state(device), setting_all((part, {"training": False}) for part in model.modules()):
        yield


def without_dropout(model: torch.nn.Module) -> AbstractContextManager[None]:
    """For a model that stays in training mode."""

    def rates(module: torch.nn.Module) -> dict[str, object]:
        names = [name for name, rate in vars(module).items() if "drop" in name and isinstance(rate, float)]
        return dict.fromkeys(["p"] if isinstance(module, torch.nn.Dropout) else names, 0.0)

    return setting_all((module, rates(module)) for module in model.modules())


@contextmanager
def as_in_training(model: torch.nn.Module) -> Iterator[None]:
    """For a model in evaluation mode: gradients on, and its layers checkpointed if it asks for that, but no dropout."""
    layers = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
    with setting_all((layer, {"training": True}) for layer in layers), without_dropout(model), torch.enable_grad():
        yield


def cache_off(model: torch.nn.Module) -> AbstractContextManager[None]:
    """As in training. It is set in the config, since a user's ``forward`` may not take the argument."""
    configs = [config for config in (config_of(model), text_config_of(model)) if getattr(config, "use_cache", False)]
    return setting_all((config, {"use_cache": False}) for config in configs)


@contextmanager
def without_zero_weights(model: torch.nn.Module) -> Iterator[None]:
    """A new layer or adapter often starts at zero, and would leak only once it has been trained."""
    zeros = [weight for weight in model.parameters() if weight.requires_grad and is_whole(weight) and not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator))
        yield
    finally:
        for weight in zeros:
            weight.data.zero_()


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


def tolerance_of(model: torch.nn.Module, dtype: torch.dtype | None = None) -> float:
    """The error that rounding alone can give. ``dtype`` is that of an autocast which the model enters by itself."""
    weight = next(weight for weight in model.parameters() if weight.is_floating_point())
    device = weight.device.type
    dtype = dtype or (torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype)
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
