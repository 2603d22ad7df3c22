"""Putting a function in front of one module's ``forward``, so that copies, pickles and other wrappers still work."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch

from hf_packing.compat.torch import forget_replica_step, on_replica
from hf_packing.training.collators.rows import Batch

Forward = Callable[..., Any]


class Interceptor(Protocol):
    """Decides how a module's own ``forward`` is called."""

    def wants(self, inputs: Batch) -> bool:
        """If not, the call goes on as it came."""

    def __call__(self, module: torch.nn.Module, forward: Forward, inputs: Batch) -> Any: ...


class Intercepted:
    """The new ``forward``, before it is bound to a module."""

    def __init__(self, module: torch.nn.Module, interceptors: list[Interceptor], extra_names: tuple[str, ...]) -> None:
        #: The outermost comes first.
        self.interceptors = interceptors
        #: What another library had put in place of the class's ``forward``.
        self.previous: Forward | None = vars(module).get("forward")
        self.module_class = type(module)
        self.extra_names = extra_names
        parameters = inspect.signature(module.forward).parameters.values()
        self.positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.names = None if takes_any else [p.name for p in parameters]

    def __call__(self, module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        forward = self.previous or partial(type(module).forward, module)
        if len(arguments) > len(self.positional):
            return forward(*arguments, **keywords)
        inputs = {**dict(zip(self.positional, arguments, strict=False)), **keywords}
        if not any(interceptor.wants(inputs) for interceptor in self.interceptors):
            return forward(*arguments, **keywords)
        if self.names is not None:
            forward = partial(_without_unknown, forward, self.names)
        for interceptor in reversed(self.interceptors):
            forward = partial(_through, interceptor, module, forward)
        return forward(**inputs)

    @property
    def __signature__(self) -> inspect.Signature:
        """``Trainer`` and ``generate`` choose what to pass by it."""
        parameters = list(inspect.signature(self.module_class.forward).parameters.values())
        added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in self.extra_names]
        return inspect.Signature(sorted([*parameters, *added], key=lambda parameter: parameter.kind))


def _through(interceptor: Interceptor, module: torch.nn.Module, forward: Forward, /, **inputs: Any) -> Any:
    return interceptor(module, forward, inputs) if interceptor.wants(inputs) else forward(**inputs)


def _without_unknown(forward: Forward, names: list[str], /, **inputs: Any) -> Any:
    """Leaves out what we add to a batch, for a ``forward`` that has no use for it."""
    ours = ("position_ids", "use_cache", "return_dict")
    return forward(**{name: value for name, value in inputs.items() if name in names or name not in ours})


class _Bound:
    """Like a bound method, which accelerate and TRL expect. A real one would be pickled as the class's own."""

    def __init__(self, function: Intercepted, module: torch.nn.Module) -> None:
        self.__func__ = function
        self.__self__ = module

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if arguments and arguments[0] is self.__self__:  # accelerate's `unwrap_model` binds it a second time
            arguments = arguments[1:]
        return self.__func__(self.__self__, *arguments, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature(list(self.__func__.__signature__.parameters.values())[1:])


def intercept(
    module: torch.nn.Module, interceptors: list[Interceptor], extra_names: tuple[str, ...] = ()
) -> Intercepted:
    function = Intercepted(module, interceptors, extra_names)
    module.forward = _Bound(function, module)
    on_replica(module, _rebind)
    return function


def _rebind(replica: torch.nn.Module) -> None:
    if isinstance(replica.forward, _Bound):
        replica.forward = _Bound(replica.forward.__func__, replica)


def release(module: torch.nn.Module, function: Intercepted) -> None:
    """Undo ``intercept``. If another library has wrapped it since, it stays, and passes every call on."""
    function.interceptors, function.extra_names = [], ()
    if getattr(vars(module).get("forward"), "__func__", None) is not function:
        return
    forget_replica_step(module)
    del module.forward
    if function.previous is not None:
        module.forward = function.previous
