"""Recurrent, convolutional and linear-attention layers, which no mask reaches."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.compat.torch import unrecorded
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import ranges
from hf_packing.training.batches.layout import SEQ_IDX, Batch, Layout
from hf_packing.training.batches.transfers import to_host, upload
from hf_packing.training.isolation.attention.call import Call, isolated_call
from hf_packing.training.isolation.attention.kernels import dtype_used
from hf_packing.training.isolation.attention.spans import Spans
from hf_packing.training.isolation.groups import PaddedGroups, call_in_groups, fixed_groups, holds_tokens, split_inputs
from hf_packing.training.isolation.patching.forwards import Forward
from hf_packing.training.isolation.probing.running import without_dropout

#: The keyword under which the ``Plan`` travels from the backbone, through each layer, to its mixer.
PLAN = "packed_call"
#: Those that are changed end where a kernel's chunk does, so that not even their rounding may reach the others.
_TRIAL, _IS_CHANGED = Layout.of_one_row(np.array([443, 69, 256, 256, 37])), np.array([True, True, False, True, False])
#: The last is faint, so that a state which fades quickly still shows in it.
_TRIAL_SCALES = np.array([1, 1, 1, 1, 2**-16])
_TRIAL_TOLERANCE = 0.05
#: For each model, whether each kind of its mixers takes boundaries. It holds only for this process's kernels.
_verdicts: WeakKeyDictionary[PreTrainedModel, dict[tuple[object, ...], bool]] = WeakKeyDictionary()


def mixers_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """In nearly every family, these own a ``Conv1d``."""
    if _convolutions(module):
        yield module
    else:
        for child in module.children():
            yield from mixers_in(child)


def _convolutions(module: torch.nn.Module) -> list[torch.nn.Conv1d]:
    children = (getattr(child, "base_layer", child) for child in module.children())  # PEFT wraps what it adapts
    return [child for child in children if isinstance(child, torch.nn.Conv1d)]


class Plan:
    """For all the mixers of one call. Each runs over an example from its start, also where that is a shared prefix."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._groups: dict[bool, PaddedGroups] = {}
        self._boundaries: dict[torch.device, Batch] = {}

    def groups(self, in_one_row: bool) -> PaddedGroups:
        if in_one_row not in self._groups:
            spans = self.call.spans
            if in_one_row:
                groups = PaddedGroups.of_one_row(spans.keys.size)
            else:
                groups = PaddedGroups(spans.keys, fixed_groups(spans.keys, self.call.most_groups))
            self._groups[in_one_row] = groups
            groups.batch_shape = spans.queries.shape
            if spans.key_tokens is not None:
                groups.read_from(spans.key_tokens, spans.query_places())
        return self._groups[in_one_row]

    def boundaries(self, device: torch.device) -> Batch:
        """The same tensors for every layer, since the kernels keep what they work out from one."""
        if device not in self._boundaries:
            self._boundaries[device] = _boundaries(self.call.spans, device)
        return self._boundaries[device]


def _boundaries(spans: Spans, device: torch.device) -> Batch:
    """Under the names that transformers hands to the kernels of linear attention, and of convolutions and Mamba 2."""
    edges = spans.for_one_call(device)[0]["cu_seq_lens_k"]
    tokens = torch.arange(spans.keys.size, device=device, dtype=edges.dtype)
    return {"cu_seq_lens_q": edges, SEQ_IDX: torch.searchsorted(edges[1:], tokens, right=True, out_int32=True)[None]}


def run_mixer(model: PreTrainedModel, module: torch.nn.Module, forward: Forward, inputs: Batch) -> Any:
    """Once, if its kernels take the examples' boundaries. Or else on one padded row for each example."""
    if PLAN in inputs:
        return _mix(model, module, forward, inputs.pop(PLAN), inputs)
    if isolated_call() is not None:
        raise IsolationError(f"the boundaries of the examples did not reach {type(module).__name__}")
    return forward(**inputs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mix(model: PreTrainedModel, module: torch.nn.Module, forward: Forward, plan: Plan, inputs: Batch) -> Any:
    shape, is_as_it_came = plan.call.spans.queries.shape, plan.call.segments is None
    name = next((name for name, value in inputs.items() if holds_tokens(value, shape) and value.ndim == 3), None)
    if name is None:
        raise IsolationError(f"{type(module).__name__} is not given one vector for each token")
    unmasked = inputs | {c.ATTENTION_MASK: None} if c.ATTENTION_MASK in inputs else inputs
    if plan.call.most_groups == 1 or not _takes_boundaries(model, module, forward, unmasked, name):
        return call_in_groups(forward, inputs if is_as_it_came else unmasked, plan.groups(in_one_row=False))
    if is_as_it_came:
        return forward(**inputs)
    bounded = partial(forward, **plan.boundaries(inputs[name].device))
    return call_in_groups(bounded, unmasked, plan.groups(in_one_row=True))


def _takes_boundaries(model: PreTrainedModel, module: Any, forward: Forward, inputs: Batch, name: str) -> bool:
    """Tried once for each kind of mixer. Only a trial tells, since an argument that a kernel lacks is dropped."""
    states = inputs[name]
    if states.is_cpu:  # none of those kernels runs there
        return False
    function = getattr(forward, "func", None) or getattr(forward, "__func__", forward)
    code = (type(module), function, repr(_convolutions(module)), module.training, getattr(model, "use_kernels", None))
    kind, verdicts = (*code, states.device, dtype_used(states.device, states.dtype)), _verdicts.setdefault(model, {})
    if kind not in verdicts:
        try:
            with unrecorded(), torch.no_grad(), without_dropout(module):
                verdicts[kind] = _passes_trial(forward, inputs, name)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # whatever a layer or a kernel makes of boundaries that it cannot take
            verdicts[kind] = False
        torch.clear_autocast_cache()  # it may hold weights that were cast without gradients
    return verdicts[kind]


def _passes_trial(forward: Forward, inputs: Batch, name: str) -> bool:
    """``inputs[name]`` is the hidden states. Noise stands in for them, so that all ranks find the same."""
    states, count, is_changed = inputs[name], _TRIAL.size, np.repeat(_IS_CHANGED, _TRIAL.lengths)
    first_token = PaddedGroups.of_one_row(count)
    first_token.batch_shape = states.shape[:2]
    first_token.read_from(np.zeros(count, np.int64), np.zeros(0, np.int64))
    (sample,) = split_inputs(inputs, first_token)
    noise = torch.randn(1, count, states.shape[2], generator=torch.Generator().manual_seed(0), device="cpu")
    scales = np.repeat(_TRIAL_SCALES, _TRIAL.lengths) * np.where(is_changed, [[1], [-2]], 1)
    noise, other_noise = upload((noise * torch.from_numpy(scales)[..., None]).to(states.dtype), states.device).split(1)

    def outputs(run: Forward, states: torch.Tensor) -> torch.Tensor:
        found = run(**sample | {name: states})
        return (found if torch.is_tensor(found) else found[0])[0].float()

    bounded = partial(forward, **_boundaries(Spans(_TRIAL), states.device))
    found, changed = to_host([outputs(bounded, noise), outputs(bounded, other_noise)])
    if not torch.equal(found[~is_changed], changed[~is_changed]):
        return False
    rows = PaddedGroups(_TRIAL, [np.arange(len(_TRIAL.starts))])
    alone = outputs(lambda **inputs: call_in_groups(forward, inputs, rows), noise)
    alone, unbounded = to_host([alone, outputs(forward, noise)])
    openings = ranges(_TRIAL.starts[1:], np.full(len(_TRIAL.starts) - 1, 3))
    # A layer whose weights still hide a leak has shown nothing.
    is_held_apart = 4 * (found - alone)[openings].norm() < (unbounded - alone)[openings].norm()
    return bool(is_held_apart and (found - alone).norm() <= _TRIAL_TOLERANCE * alone.norm())
