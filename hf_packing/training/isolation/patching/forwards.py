"""Putting a function in front of one module's ``forward``, so that copies, pickles and other wrappers still work."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hf_packing.compat.torch import forget_replica_step, on_replica
from hf_packing.training.batches.layout import Batch

Forward = Callable[..., Any]
#: Is given a module, its own ``forward`` and the arguments by name, and decides how that is called.
Handler = Callable[[Any, Forward, Batch], Any]
#: What we add to a call, and leave out again for a ``forward`` that has no use for it.
_OPTIONAL = ("position_ids", "use_cache", "return_dict")


class Interceptor:
    """Takes the place of a module's ``forward``."""

    def __init__(self, module: torch.nn.Module, handler: Handler) -> None:
        self.module = module
        self.handler: Handler | None = handler
        #: What another library had put in place of the class's ``forward``.
        self.previous: Forward | None = vars(module).get("forward")
        parameters = inspect.signature(module.forward).parameters.values()
        declared = list(self.__signature__.parameters.values())[1:]
        # A wrapper may take only `*args`.
        self.positional = _positional(parameters) or _positional(declared)
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.unknown = () if takes_any else tuple(set(_OPTIONAL) - {p.name for p in parameters})
        module.forward = self.bound = _Bound(self, module)
        on_replica(module, _rebind)

    def __call__(self, module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        forward = self.previous or partial(type(module).forward, module)
        if self.handler is None or len(arguments) > len(self.positional):
            return forward(*arguments, **keywords)
        inputs = {**dict(zip(self.positional, arguments, strict=False)), **keywords}
        return self.handler(module, partial(_without, self.unknown, forward) if self.unknown else forward, inputs)

    @property
    def __signature__(self) -> inspect.Signature:
        """``Trainer`` and ``generate`` choose what to pass by it."""
        return inspect.signature(type(self.module).forward)

    def is_in_place(self) -> bool:
        """Whether the module's ``forward`` is this, or a wrapper that says it leads here, as accelerate's do."""
        forward = vars(self.module).get("forward")
        while forward is not None and forward is not self.bound and forward is not self:
            forward = getattr(forward, "__func__", None) or getattr(forward, "__wrapped__", None)
        return forward is not None

    def remove(self) -> None:
        """If another library has wrapped it since, it stays, and passes every call on."""
        self.handler = None
        if getattr(vars(self.module).get("forward"), "__func__", None) is self:
            forget_replica_step(self.module)
            del self.module.forward
            if self.previous is not None:
                self.module.forward = self.previous


def _positional(parameters: Any) -> list[str]:
    return [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]


def _without(names: tuple[str, ...], forward: Forward, /, **inputs: Any) -> Any:
    return forward(**without(inputs, *names))


def without(inputs: Batch, *names: str) -> Batch:
    return {name: value for name, value in inputs.items() if name not in names}


class _Bound:
    """Like a bound method, which accelerate and TRL expect. A real one would be pickled as the class's own."""

    def __init__(self, function: Interceptor, module: torch.nn.Module) -> None:
        self.__func__ = function
        self.__self__ = module

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if arguments and arguments[0] is self.__self__:  # accelerate's `unwrap_model` binds it a second time
            arguments = arguments[1:]
        return self.__func__(self.__self__, *arguments, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature(list(self.__func__.__signature__.parameters.values())[1:])


def _rebind(replica: torch.nn.Module) -> None:
    if isinstance(replica.forward, _Bound):
        replica.forward = _Bound(replica.forward.__func__, replica)
