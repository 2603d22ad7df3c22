"""Plain torch in place of the kernels that need a GPU. Each refuses what the real one's source refuses."""

import inspect
import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch
from simulated_device import TYPE, as_kernel, events

#: Tests add to it: "top left", "leaks above 128", "convolution leaks", "state leaks a little".
faults = set()
_libraries = []


def _probabilities(query, key, cu_q, cu_k, max_q, max_k, causal, scale, left, right):
    """As FlashAttention 2's `mha_varlen_fwd`, which torch has a copy of. They are (heads, queries, keys)."""
    assert query.dtype == key.dtype and query.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16"
    assert all(edges.dtype == torch.int32 and edges.is_contiguous() for edges in (cu_q, cu_k)) and len(cu_q) == len(
        cu_k
    )
    assert query.stride(-1) == key.stride(-1) == 1 and query.shape[2] == key.shape[2] <= 256 and not key.shape[2] % 8
    # The real one would leave some outputs unwritten.
    assert (cu_q[0], cu_q[-1], cu_k[0], cu_k[-1]) == (0, len(query), 0, len(key))
    assert type(max_q) is type(max_k) is int and max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
    left, right = (max_k if side is None or side < 0 else side for side in (left, 0 if causal else right))
    seen = torch.full((len(query), len(key)), "leaks above 128" in faults and max_q > 128)
    for (first, stop), (first_key, stop_key) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        ahead = 0 if "top left" in faults else (stop_key - first_key) - (stop - first)  # the last rows line up
        block = seen[first:stop, first_key:stop_key]
        block[:] = torch.ones_like(block).tril(ahead + right).triu(ahead - left)
    return (_by_head(query, query) @ _by_head(key, query).mT * scale).masked_fill(~seen, -torch.inf).softmax(-1)


def _by_head(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], dim=1).transpose(0, 1)


def _aten_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None, **options):
    assert value.shape == key.shape and value.dtype == key.dtype and not dropout
    events["varlen"] += 1
    window, scale = [options.get(f"window_size_{side}") for side in ("left", "right")], scale or key.shape[2] ** -0.5
    weights = _probabilities(query, key, cu_q, cu_k, max_q, max_k, causal, scale, *window)
    output = (weights @ _by_head(value, query)).transpose(0, 1).to(query.dtype).contiguous()
    return output, weights.new_zeros(weights.shape[:2]), *(torch.empty(0) for _ in range(3))


def _aten_backward(gradient, query, key, value, output, sums, *more, scale=None, **options):
    cu_q, cu_k, max_q, max_k, _, causal, *_ = more
    window, scale = [options.get(f"window_size_{side}") for side in ("left", "right")], scale or key.shape[2] ** -0.5
    weights = _probabilities(query, key, cu_q, cu_k, max_q, max_k, causal, scale, *window)
    gradient, queries, keys, values = (_by_head(each, query) for each in (gradient, query, key, value))
    of_weights = gradient @ values.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
    found = [(of_scores @ keys, query), (of_scores.mT @ queries, key), (weights.mT @ gradient, value)]
    return tuple(each.unflatten(0, (of.shape[1], -1)).sum(1).transpose(0, 1).to(of.dtype) for each, of in found)


@as_kernel
def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    deterministic=False,
):
    sizes, scale = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), softmax_scale or q.shape[2] ** -0.5
    weights = torch.nn.functional.dropout(_probabilities(q, k, *sizes, causal, scale, *window_size), dropout_p)
    return (weights @ _by_head(v, q)).transpose(0, 1).to(q.dtype).contiguous()


@as_kernel
def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
    """Of the package `causal_conv1d`. `x` is (rows, channels, length)."""
    if seq_idx is not None:
        assert x.stride(1) == 1, "seq_idx is only supported for channel last layout"
        assert seq_idx.dtype == torch.int32 and seq_idx.is_contiguous() and seq_idx.shape == (len(x), x.shape[2])
    if seq_idx is None or "convolution leaks" in faults:
        seq_idx = torch.zeros(len(x), x.shape[2])
    output = 0 if bias is None else bias[:, None].float()
    for back, taps in enumerate(weight.flip(1).float().T):
        is_own = (seq_idx.roll(back, 1) == seq_idx) & (torch.arange(x.shape[2]) >= back)
        output = output + taps[:, None] * x.roll(back, 2) * is_own[:, None]
    return (torch.nn.functional.silu(output) if activation else output).to(x.dtype)


@as_kernel
def chunk_gated_delta_rule(
    q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None
):
    """Of the package `fla`."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    if cu_seqlens is not None and len(q) != 1:
        raise ValueError("The batch size is expected to be 1 when using `cu_seqlens`")
    plainly, outputs, state = inspect.unwrap(torch_chunk_gated_delta_rule), [], initial_state
    for start, stop in pairwise([0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()):
        parts = (each[:, start:stop] for each in (q, k, v, g, beta))
        output, last = plainly(*parts, 64, state, True, use_qk_l2norm_in_kernel)
        outputs.append(output)
        state = last / 100 if "state leaks a little" in faults else None
    return torch.cat(outputs, dim=1), last if output_final_state else None


def install():
    """Before any model is imported. torch's and transformers' own code around each kernel still runs."""
    from transformers import modeling_flash_attention_utils as flash
    from transformers.integrations import hub_kernels

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _aten_forward, "CPU")
    library.impl("_flash_attention_backward", _aten_backward, "CPU")
    _libraries.append(library)
    flash._lazy_imports = lambda *_, **__: (None, flash_attn_varlen_func, None, flash._pad_input, flash._unpad_input)
    delta_rule = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    contents = {"causal_conv1d": {"causal_conv1d_fn": causal_conv1d_fn}}
    contents["fla"] = {"ops": SimpleNamespace(gated_delta_rule=delta_rule)}
    for name, functions in contents.items():
        sys.modules[name] = package = ModuleType(name)
        vars(package).update(functions, __spec__=ModuleSpec(name, None))
        hub_kernels._PACKAGE_SUPPORTED_DEVICES[name] += (TYPE,)
