"""The private names of torch that this library uses. ``tests/compat`` pins them."""

from collections.abc import Callable
from functools import partial

import torch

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


def compiling_one_graph() -> bool:
    """Whether ``torch.compile`` is tracing this with ``fullgraph=True``, so that no shape may depend on the data."""
    return bool(torch.compiler.is_dynamo_compiling() and _allows_no_break())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_no_break() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)
