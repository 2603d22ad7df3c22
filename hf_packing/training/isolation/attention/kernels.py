"""Attention kernels that take all the spans of a call at once. States are (tokens, heads, size)."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from hf_packing.compat.torch import unrecorded
from hf_packing.training.batches.layout import FLASH_ARGUMENTS, Batch, Layout
from hf_packing.training.batches.transfers import to_host, upload
from hf_packing.training.isolation.attention.rules import Reach
from hf_packing.training.isolation.attention.spans import Spans
from hf_packing.training.isolation.groups import take_copies

#: One of transformers' attention functions, and its queries, keys and values.
Attention = Callable[..., Any]
States = Sequence[torch.Tensor]
#: The heads and their size, of the queries and of the keys.
_Shapes = tuple[torch.Size, torch.Size]
#: Options of an attention function that change the scores in ways that the variable-length kernel does not.
_BEYOND_VARLEN = ("softcap", "s_aux", "position_bias")
#: The queries of each trial's two spans. Above 128, torch 2.14 may run cuDNN in place of FlashAttention.
_TRIAL_LENGTHS = ((15, 9), (200, 70))
#: Several times the rounding of bfloat16.
_TRIAL_TOLERANCE = 0.03


def flash(function: Attention, module: torch.nn.Module, states: States, spans: Spans, options: Batch) -> torch.Tensor:
    """transformers' FlashAttention, told the boundaries even if the model does not pass them on."""
    if spans.queries.shape[0] > 1 or any(options.get(name) is None for name in FLASH_ARGUMENTS):
        boundaries, states = _with_keys_gathered(states, spans)
        options = options | boundaries
    return function(module, *(tensor[None].transpose(1, 2) for tensor in states), None, **options)[0].flatten(0, 1)


def varlen_takes(states: States, spans: Spans, reach: Reach, options: Batch) -> bool:
    query, key, value = states
    if options.get("dropout") or any(options.get(name) is not None for name in _BEYOND_VARLEN):
        return False
    dtype = dtype_used(query.device, query.dtype)
    if not _has_varlen(query.device, dtype) or value.shape[1] != key.shape[1] or value.shape[2] > key.shape[2]:
        return False
    kind, shapes = Reach(*(min(side, 1) for side in reach)), (query.shape[1:], key.shape[1:])
    return _varlen_is_right(query.device, dtype, shapes, kind, spans.key_tokens is not None)


def varlen(states: States, spans: Spans, reach: Reach, scale: float | None) -> torch.Tensor:
    """PyTorch's variable-length attention."""
    from torch.nn.attention.varlen import varlen_attn

    dtype, size = dtype_used(states[0].device, states[0].dtype), states[2].shape[2]
    boundaries, (query, key, value) = _with_keys_gathered([tensor.to(dtype).contiguous() for tensor in states], spans)
    options: Batch = {"scale": scale, "window_size": tuple(reach)}
    if query.shape[1] != key.shape[1] and _asks_about_grouped_heads(varlen_attn):
        options["enable_gqa"] = True
    if size == key.shape[2]:
        return varlen_attn(query, key, value, *boundaries.values(), **options)
    value = torch.nn.functional.pad(value, (0, key.shape[2] - size))  # latent attention has smaller values
    return varlen_attn(query, key, value, *boundaries.values(), **options)[..., :size].contiguous()


def has_one_call(implementation: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a kernel is to be expected, before any layer has shown its heads and its options."""
    return "flash" in implementation or (implementation == "sdpa" and _has_varlen(device, dtype_used(device, dtype)))


def dtype_used(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else dtype


def _with_keys_gathered(states: States, spans: Spans) -> tuple[Batch, States]:
    """With the boundaries. Both kernels take a span's queries for the last of its keys."""
    boundaries, tokens = spans.for_one_call(states[0].device)
    return boundaries, states if tokens is None else [states[0], *(take_copies(each, tokens) for each in states[1:])]


@cache
def _asks_about_grouped_heads(kernel: Callable[..., Any]) -> bool:
    """In torch 2.11 it takes them unasked, and has no such option."""
    return "enable_gqa" in inspect.signature(kernel).parameters


def _has_varlen(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type not in ("cpu", "mps", "xla") and dtype in (torch.float16, torch.bfloat16)


@cache
def _varlen_is_right(device: torch.device, dtype: torch.dtype, shapes: _Shapes, kind: Reach, is_tree: bool) -> bool:
    """Tried once for each kind of call, because what the kernel supports depends on the card and on torch's release."""
    try:
        with unrecorded(), torch.inference_mode(False), torch.enable_grad():
            error = _error_of_trials(device, dtype, shapes, kind, is_tree)
        failure = None if error <= _TRIAL_TOLERANCE else f"its results are off by {error:.2g}"
    except torch.OutOfMemoryError:
        raise
    except (ImportError, TypeError, ValueError, RuntimeError, AssertionError) as refusal:
        failure = str(refusal).partition("\n")[0]
    if failure is not None:
        warnings.warn(f"variable-length attention is not usable here, so sdpa is used: {failure}", stacklevel=1)
    return failure is None


def _error_of_trials(device: torch.device, dtype: torch.dtype, shapes: _Shapes, kind: Reach, is_tree: bool) -> float:
    """The largest, over the outputs and the gradients. A side of ``kind`` is 1 where there is a window."""
    found, expected = [], []
    for first, second in _TRIAL_LENGTHS:
        reach = Reach(*(first // 4 if side == 1 else side for side in kind))
        spans = _two_spans(first, second, shared=first * 3 // 4 if is_tree else 0)
        of_the_kernel, plain = _trial(device, dtype, shapes, reach, spans)
        found += of_the_kernel
        expected += plain
    pairs = zip(to_host(found), expected, strict=True)
    return float(torch.stack([(mine - right).norm() / right.norm() for mine, right in pairs]).max())


def _two_spans(first: int, second: int, shared: int) -> Spans:
    queries, keys = (Layout.of_one_row(np.array([first, second + more])) for more in (0, shared))
    return Spans(queries, keys, np.r_[:first, :shared, first : first + second] if shared else None)


def _trial(
    device: torch.device, dtype: torch.dtype, shapes: _Shapes, reach: Reach, spans: Spans
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The kernel's output and gradients, and those of plain attention on the host."""
    generator, count, scale = torch.Generator().manual_seed(0), spans.queries.shape[1], 1.5 * shapes[0][1] ** -0.5
    heads = [shapes[0][0], shapes[1][0], shapes[1][0], shapes[0][0]]
    noise = torch.randn(count, sum(heads), shapes[0][1], generator=generator, device="cpu").to(dtype)
    mask, tokens = torch.zeros(count, count, dtype=torch.bool, device="cpu"), torch.arange(count, device="cpu")
    paths = tokens if spans.key_tokens is None else tokens[spans.key_tokens]
    for path, shared in zip(paths.split(spans.keys.lengths.tolist()), spans.shared.tolist(), strict=True):
        depths = tokens[: len(path)]
        mask[path[shared:, None], path] = reach.sees(None, None, depths[shared:, None], depths)

    def plainly(states: States) -> torch.Tensor:
        query, key, value = (each.repeat_interleave(heads[0] // each.shape[1], 1).transpose(0, 1) for each in states)
        return ((query @ key.mT * scale).masked_fill(~mask, -torch.inf).softmax(-1) @ value).transpose(0, 1)

    def with_gradients(attend: Callable[[States], torch.Tensor], noise: torch.Tensor) -> list[torch.Tensor]:
        *states, direction = (part.contiguous().requires_grad_() for part in noise.split(heads, dim=1))
        output = attend(states)
        return [each.detach() for each in (output, *torch.autograd.grad(output, states, direction.to(output.dtype)))]

    found = with_gradients(lambda states: varlen(states, spans, reach, scale), upload(noise, device))
    return found, with_gradients(plainly, noise.float())
