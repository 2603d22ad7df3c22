"""Setting attributes of other objects for the length of a block."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def setting(owner: object, **values: object) -> Iterator[None]:
    """These attributes of one object, for the time being."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextmanager
def setting_all(changes: Iterable[tuple[object, dict[str, object]]]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, values in changes:
            stack.enter_context(setting(owner, **values))
        yield
