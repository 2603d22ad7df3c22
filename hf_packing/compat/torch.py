"""The private names of torch that this library uses. ``tests/compat`` pins them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

#: For the torch format of a stream. Only `training/` and this file import torch.
from_numpy = torch.from_numpy


def on_replica(module: torch.nn.Module, step: Callable[[torch.nn.Module], None]) -> None:
    """Have ``DataParallel`` run ``step`` on each replica that it makes of this module."""
    module._replicate_for_data_parallel = partial(_replica, module, step)


def _replica(module: torch.nn.Module, step: Callable[[torch.nn.Module], None]) -> torch.nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)
    step(replica)
    return replica


def forget_replica_step(module: torch.nn.Module) -> None:
    vars(module).pop("_replicate_for_data_parallel", None)


def is_replica(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "_is_replica", False))


def edits_of(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return int(tensor._version)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For work that is done only once, inside a layer that may be checkpointed and then replayed without it."""
    with _disable_current_modes(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        yield


def compiling_one_graph() -> bool:
    """Whether ``torch.compile`` is tracing this with ``fullgraph=True``, so that no shape may depend on the data."""
    return bool(torch.compiler.is_dynamo_compiling() and _allows_no_break())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_no_break() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)
