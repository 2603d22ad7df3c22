"""Gradients to compare, without holding two of them whole and without touching those that the model has."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

_KEPT_OF_EACH_WEIGHT = 4096


class GradientSample:
    """The same few thousand entries of each weight's gradient."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]

    def of(self, outputs: Iterable[torch.Tensor]) -> torch.Tensor:
        """For a fixed random weighting of the outputs, summed over all tokens. Each is (tokens, size)."""
        theirs = [weight.grad for weight in self.weights]
        try:
            for weight in self.weights:
                weight.grad = None
            done = 0
            for output in outputs:
                # Reentrant checkpointing works only with `backward`, not with `torch.autograd.grad`.
                output.backward(_direction(output, done))
                done += len(output)
            return torch.cat([_some_of(weight) for weight in self.weights])
        finally:
            for weight, gradient in zip(self.weights, theirs, strict=True):
                weight.grad = gradient


def _direction(output: torch.Tensor, first_token: int) -> torch.Tensor:
    """It differs from token to token, so that gradients sent to the wrong token do not cancel."""
    tokens = torch.arange(first_token, first_token + len(output)).cos().to(output)
    columns = torch.randn(output.shape[1:], generator=torch.Generator().manual_seed(0)).to(output)
    return tokens.view(-1, *[1] * columns.ndim) * (columns / columns.numel() ** 0.5)


def _some_of(weight: torch.Tensor) -> torch.Tensor:
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
    values = (gradient.to_local() if hasattr(gradient, "to_local") else gradient).to_dense().flatten()
    step = len(values) // _KEPT_OF_EACH_WEIGHT | 1  # odd, so that it does not stay in one column
    return values[::step].float().cpu()


@contextmanager
def as_in_training(model: torch.nn.Module) -> Iterator[None]:
    """For a model in evaluation mode: gradients on, and its layers checkpointed if it asks for that, but no dropout."""
    layers = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
    rates = [
        (layer, name, rate)
        for layer in layers
        for name, rate in vars(layer).items()
        if "drop" in name and isinstance(rate, float)
    ]
    try:
        for layer in layers:
            layer.training = True
        for layer, name, _ in rates:
            setattr(layer, name, 0.0)
        with torch.enable_grad():
            yield
    finally:
        for layer, name, rate in rates:
            setattr(layer, name, rate)
        for layer in layers:
            layer.training = False
