"""Recognising a model's rule of who sees whom, without applying it to a batch."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

#: From a row, a head, a query's place and a key's place to whether the query sees the key.
Rule = Callable[..., torch.Tensor]
NO_SHORTCUT = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
#: A side of a window that has no end, as the kernels write it.
ALL = -1


class Reach(NamedTuple):
    """How far every token sees within its example."""

    back: int
    ahead: int

    def within(self, length: int) -> "Reach":
        """A window that no example fills is none."""
        return Reach(*(ALL if side and side >= length - 1 else side for side in self))

    def sees(self, row: object, head: object, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        """As a ``Rule``."""
        is_not_too_early = key >= (0 if self.back == ALL else query - self.back)
        return is_not_too_early if self.ahead == ALL else is_not_too_early & (key <= query + self.ahead)


def reach_of(rule: Rule, window: int | None) -> Reach | None:
    """None unless the rule is one of transformers' four plain ones. Any other may differ from batch to batch."""
    plain = {
        Reach(ALL, 0): masking_utils.causal_mask_function,
        Reach(ALL, ALL): masking_utils.bidirectional_mask_function,
    }
    if window:
        plain[Reach(window - 1, 0)] = masking_utils.sliding_window_causal_mask_function(window)
        plain[Reach(window, window)] = masking_utils.sliding_window_bidirectional_mask_function(window)
    form = _form(rule)
    return next((reach for reach, known in plain.items() if form in map(_form, _also_for_packs(known))), None)


def _also_for_packs(rule: Rule) -> list[Rule]:
    """Where positions restart, transformers keeps a rule within each example. Newer releases move it there first."""
    some_tensor, move = torch.empty(0), getattr(masking_utils, "remap_positions_for_packed_sequence", None)
    moved = rule if move is None else move(rule, some_tensor)
    return [rule, masking_utils.and_masks(moved, masking_utils.packed_sequence_mask_function(some_tensor))]


def _form(value: object) -> Hashable:
    """A function's code, and what it closes over. All tensors have the same form."""
    if isinstance(value, FunctionType):
        value = _without_empty_blocks(value)
        return value.__code__, _form(_closed_over(value))
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    return value if isinstance(value, int) else torch.Tensor if torch.is_tensor(value) else id(value)


def _without_empty_blocks(rule: Rule) -> Rule:
    """Some models let each image's tokens see each other even in a batch that has none. This reads one number."""
    parts: Any = _closed_over(rule)[0] if rule.__code__ is masking_utils.or_masks().__code__ else ()
    has_blocks = (
        len(parts) == 2 and getattr(parts[1], "__code__", None) is masking_utils.blockwise_overlay(None).__code__
    )
    is_empty = has_blocks and isinstance(parts[0], FunctionType) and not (_closed_over(parts[1])[0] >= 0).any()
    return parts[0] if is_empty else rule


def _closed_over(function: Rule) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())
