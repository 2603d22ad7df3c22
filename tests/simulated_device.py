"""A device whose tensors hold real values. As on a GPU, they do not mix with the host's, and reading one waits.

`start` changes torch for the whole process, so it is for a process of its own.
"""

from collections import Counter
from contextlib import contextmanager
from functools import cache, wraps

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

TYPE, DEVICE = "sim", "sim:0"
aten = torch.ops.aten
#: The host needs their result, or its size.
_READS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount}
_READS |= {aten._unique2, aten.unique_consecutive, aten.unique_dim}
#: These alone take indices from the host, which they upload.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FACTORIES = ["empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "linspace", "eye"]
_IN_HALF_PRECISION = ["linear", "matmul", "addmm", "bmm", "conv1d", "scaled_dot_product_attention"]
#: "waits" for blocking reads and copies, "uploads" for copies that do not block, and each kernel's calls by its name.
events = Counter()
_libraries = []


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def as_subclass(self, other):
        return (OnDevice if other is torch.Tensor else _both(other))(self.held) if self.dtype == torch.long else self

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        options, kind = options or {}, operation.overloadpacket
        if kind is aten.copy_:
            return _copy(*arguments, **options)
        leaves_device = options.get("device") is not None and torch.device(options["device"]).type == "cpu"
        from_host = [each for each in tree_leaves((arguments, options)) if _is_on_host(each)]
        if kind in _INDEXING:
            indices = [each for each in arguments[1] if each is not None]
            from_host = [each for each in from_host if not any(each is index for index in indices)]
            events["waits"] += sum(isinstance(each, OnDevice) == (each.dtype == torch.bool) for each in indices)
        if from_host:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} has one on the host")
        is_unsized = operation is aten.repeat_interleave.Tensor and options.get("output_size") is None
        events["waits"] += kind in _READS or is_unsized or (leaves_device and kind is aten._to_copy)
        result = operation(*tree_map(_held, arguments), **_on_host(tree_map(_held, options)))
        if leaves_device:
            return result
        result = tree_map(lambda each: OnDevice(each) if torch.is_tensor(each) else each, result)
        return return_and_correct_aliasing(operation, arguments, options, result)


@cache
def _both(other):
    return type(other.__name__, (other, OnDevice), {})


def _is_on_host(value):
    """A single number does not count: it is passed to a kernel as an argument."""
    return torch.is_tensor(value) and not isinstance(value, OnDevice) and value.ndim > 0 and value.numel() > 0


def _held(value):
    return value.held if isinstance(value, OnDevice) else value


def _on_host(options):
    return options | {"device": "cpu"} if "device" in options else options


def _copy(target, source, non_blocking=False):
    if isinstance(target, OnDevice) != isinstance(source, OnDevice):
        events["uploads" if non_blocking and isinstance(target, OnDevice) else "waits"] += 1
    _held(target).copy_(_held(source))
    return target


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.held.detach() if isinstance(tensor, OnDevice) else OnDevice(tensor.detach())

    @staticmethod
    def backward(context, gradient):
        return _Crossing.apply(gradient)


def as_kernel(function):
    """Runs a function of the host's tensors as if on the device, which all its tensors must be on."""

    @wraps(function)
    def kernel(*arguments, **options):
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        assert all(isinstance(each, OnDevice) for each in tensors), f"{function.__name__} was given a host's tensor"
        events[function.__name__] += 1
        arguments, options = tree_map_only(torch.Tensor, _Crossing.apply, (arguments, options))
        return tree_map_only(torch.Tensor, _Crossing.apply, function(*arguments, **options))

    return kernel


class _Backend(_DummyBackendModule):
    """Random numbers come from the host's generator."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    @contextmanager
    def device(self, index):
        yield


def start():
    _setup_privateuseone_for_python_backend(TYPE, _Backend())
    library = torch.library.Library("aten", "IMPL")
    for name in _FACTORIES:
        packet, _, overload = name.partition(".")
        library.impl(name, _factory(getattr(getattr(aten, packet), overload or "default")), "PrivateUse1")
    library.impl("_copy_from", lambda source, target, *more: _copy(target, source, *more), "PrivateUse1")
    for name in _IN_HALF_PRECISION:
        library.impl(name, _autocast(getattr(aten, name).default), "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend([library, others])
    torch.accelerator.empty_cache = lambda: None  # it has no allocator
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that tied weights stay tied


def _autocast(operation):
    def in_half_precision(*arguments, **options):
        def cast(tensor):
            return tensor.to(torch.get_autocast_dtype(TYPE)) if tensor.is_floating_point() else tensor

        arguments, options = tree_map_only(torch.Tensor, cast, (arguments, options))
        with torch.autocast(TYPE, enabled=False):
            return operation(*arguments, **options)

    return in_half_precision


def _factory(operation):
    return lambda *arguments, **options: OnDevice(operation(*arguments, **_on_host(options)))


@contextmanager
def counting():
    """Gives the events inside it, once it has ended."""
    before, found = events.copy(), Counter()
    yield found
    found.update(events - before)
