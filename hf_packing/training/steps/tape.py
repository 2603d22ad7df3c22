"""TRL's losses, on passes and then on the trainer's own batches.

In a pass, the model's outputs for each example are recorded. The loss is then run once more on each of the trainer's
batches, with those in place of the model. So the trainer logs the loss and the metrics that it would have logged.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from hf_packing.core import columns as c
from hf_packing.core.ragged import Ints, Numbers, ranges
from hf_packing.training.batches.layout import Batch, Layout, segments_of
from hf_packing.training.batches.loss import Arrays
from hf_packing.training.batches.transfers import HostCopies, upload
from hf_packing.training.steps.units import as_array

#: One example's outputs in each call of a model.
Record = list[Arrays]
#: From what stands for the model to the loss.
LossWith = Callable[[Callable[..., Any]], torch.Tensor]

#: A reward model's, with a row for each example. Any other output has a value for each token that predicts another.
_SCORES = "logits"
#: Before the name of an output, for the derivative of the step's loss by it.
_SLOPE = "slope of "


class _Call:
    """One call of a model. Its outputs are cut off from the model, so that their derivatives can be weighted."""

    def __init__(self, inputs: Batch) -> None:
        self.segments = segments_of(inputs)
        self.outputs: dict[str, torch.Tensor] = {}
        self.leaves: dict[str, torch.Tensor] = {}

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.segments)

    @cached_property
    def places(self) -> Ints:
        """Where the examples' values are in a flattened output, which lacks the last column."""
        return ranges(self.layout.starts - self.layout.starts // self.layout.shape[1], self.layout.lengths - 1)

    def giving(self, outputs: dict[str, torch.Tensor]) -> SimpleNamespace:
        self.outputs = outputs
        self.leaves = {name: each.detach().requires_grad_() for name, each in outputs.items() if each.requires_grad}
        return SimpleNamespace(**self.outputs | self.leaves)

    def split(self, name: str, values: torch.Tensor) -> Sequence[Numbers]:
        if name.removeprefix(_SLOPE) == _SCORES:
            return list(as_array(values))
        return np.split(as_array(values).ravel()[self.places], (self.layout.lengths - 1).cumsum()[:-1])

    def join(self, name: str, examples: Sequence[Numbers], like: Numbers) -> torch.Tensor:
        """The reverse of ``split``, with zeros at the padding. Without examples, it is all zeros."""
        if name.removeprefix(_SLOPE) == _SCORES:
            return torch.from_numpy(np.stack(examples or [np.zeros_like(like)] * self.layout.shape[0]))
        values = np.zeros((self.layout.shape[0], self.layout.shape[1] - 1), like.dtype)
        if examples:
            values.ravel()[self.places] = np.concatenate(examples)
        return torch.from_numpy(values)


def _slopes(loss: torch.Tensor, calls: list[_Call]) -> Iterator[tuple[int, str, torch.Tensor]]:
    """For each output that the loss follows: the number of its call, its name, and the derivatives."""
    places = [(number, name) for number, call in enumerate(calls) for name in call.leaves]
    slopes = torch.autograd.grad(loss, [calls[number].leaves[name] for number, name in places], allow_unused=True)
    for (number, name), slope in zip(places, slopes, strict=True):
        if slope is not None:
            yield number, name, slope


def record(
    trainer: Trainer, model: Any, loss_with: LossWith, positions: torch.Tensor | None, factors: Sequence[float]
) -> tuple[torch.Tensor, list[Record]]:
    """Run a pass. The tensor has the gradients of the loss, with each example's part multiplied by its factor."""
    calls: list[_Call] = []
    is_in_policy = False

    def noted(inputs: Batch, outputs: Any) -> SimpleNamespace:
        calls.append(_Call(inputs))
        return calls[-1].giving({name: each for name, each in outputs.items() if getattr(each, "ndim", 0) == 2})

    def policy(**inputs: Any) -> SimpleNamespace:
        nonlocal is_in_policy
        inputs, is_in_policy = inputs if positions is None else {c.POSITION_IDS: positions, **inputs}, True
        outputs, is_in_policy = model(**inputs), False
        return noted(inputs, outputs)

    def reference(module: torch.nn.Module, arguments: Any, inputs: Batch, outputs: Any) -> Any:
        return outputs if is_in_policy else noted(inputs, outputs)

    held = getattr(trainer, "ref_model", None)  # without one, it is the policy with its adapter switched off
    with (trainer.model if held is None else held).register_forward_hook(reference, with_kwargs=True):
        loss = loss_with(policy)
    slopes, terms = list(_slopes(loss, calls)), []
    wanted = [each for call in calls for each in (call.segments, *call.outputs.values())]
    on_host = HostCopies([*wanted, *(slope for _, _, slope in slopes)])
    for call in calls:
        call.segments = on_host(call.segments)
    found = [{name: call.split(name, on_host(each)) for name, each in call.outputs.items()} for call in calls]
    for number, name, slope in slopes:
        by_example = zip(calls[number].split(name, on_host(slope)), factors, strict=True)
        weighted = [own * factor if factor else np.zeros_like(own) for own, factor in by_example]
        found[number][_SLOPE + name], output = weighted, calls[number].outputs[name]
        terms.append((output * upload(calls[number].join(name, weighted, weighted[0]), output.device)).sum())
    records = [[{name: own[name][n] for name in own} for own in found] for n in range(len(factors))]
    return torch.stack(terms).sum(), records


class Replay:
    """Stands in for the models of one of the trainer's batches. ``like`` is any record, and an idle batch has none."""

    def __init__(self, records: Sequence[Record], like: Record, device: torch.device) -> None:
        self.records, self.like, self.device = records, like, device
        self.calls: list[_Call] = []

    def __call__(self, **inputs: Any) -> SimpleNamespace:
        number, call, outputs = len(self.calls), _Call(inputs), {}
        for name, like in self.like[number].items():
            if not name.startswith(_SLOPE):
                values = upload(call.join(name, [each[number][name] for each in self.records], like), self.device)
                outputs[name] = values.requires_grad_(torch.is_grad_enabled() and _SLOPE + name in self.like[number])
        self.calls.append(call)
        return call.giving(outputs)

    def squared_errors(self, loss: torch.Tensor) -> Numbers:
        """How far the passes' derivatives were from those of this loss, the size of those, and their number."""
        sums = np.zeros(3)
        for number, name, slopes in _slopes(loss, self.calls):
            wanted = np.concatenate(self.calls[number].split(name, slopes)).astype(np.float64)
            used = np.concatenate([each[number][_SLOPE + name] for each in self.records])
            sums += [np.square(used - wanted).sum(), np.square(wanted).sum(), wanted.size]
        return sums
