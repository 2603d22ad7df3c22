"""Telling the wrappers of a model that a pass is not the last of its step."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from hf_packing.core.attributes import setting


def without_update() -> AbstractContextManager[None]:
    """Under DeepSpeed, ``accelerator.backward`` updates the weights whenever ``sync_gradients`` is set."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized() or state.AcceleratorState().deepspeed_plugin is None:
        return nullcontext()
    return setting(state.GradientState(), sync_gradients=False)


@contextmanager
def without_sync(model: torch.nn.Module) -> Iterator[None]:
    """The wrapper may lie inside a compiled model or a ``LightningModule``."""
    with ExitStack() as stack:
        for module in model.modules():
            if hasattr(type(module), "set_gradient_accumulation_boundary"):  # DeepSpeed, whose ZeRO refuses `no_sync`
                if getattr(module, "managed_gradient_accumulation", lambda: True)():  # or else it waits for `step`
                    module.set_gradient_accumulation_boundary(False)
                    stack.callback(module.set_gradient_accumulation_boundary, True)
                break
            if hasattr(type(module), "no_sync"):
                stack.enter_context(module.no_sync())
                break
            if hasattr(type(module), "set_requires_gradient_sync"):
                module.set_requires_gradient_sync(False, recurse=False)
                stack.callback(module.set_requires_gradient_sync, True, recurse=False)
        yield
