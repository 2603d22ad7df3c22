"""``Call``: all that the host has planned for one call of a prepared model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from transformers import PreTrainedConfig

from hf_packing.training.batches.layout import Layout
from hf_packing.training.batches.transfers import HostCopies
from hf_packing.training.isolation.attention.rectangles import Rectangles
from hf_packing.training.isolation.attention.spans import Spans
from hf_packing.training.isolation.attention.tree import PrefixTree
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.groups import CALLS


class Call:
    """One call of a prepared model, from its head down to its layers. Without ``segments``, it is run as it came."""

    #: The examples of the batch, or its rows if it ``has_fillers``. A single compiled graph cannot know them.
    layout: Layout

    def __init__(self, config: PreTrainedConfig, on_host: HostCopies | None = None) -> None:
        #: That of the text model. A vision tower has another, and is left alone.
        self.config = config
        self.on_host = on_host or HostCopies()
        self.segments: torch.Tensor = None
        self.positions: torch.Tensor = None
        #: False for a padded batch whose padding or repeats are left out.
        self.has_packs = self.has_images = False
        #: It is run as it came, and fillers make up the calls that another rank's batch may need.
        self.has_fillers = False
        #: The most groups in which a mixer or a backbone runs. With peers, it is exactly so many.
        self.most_groups = CALLS
        self.method = Method.LAYERS
        #: Attention runs on whole rows, under one mask.
        self.whole = False
        #: If there is one, the layers are given its nodes in place of the batch.
        self.tree: PrefixTree | None = None
        #: The positions, in the flattened batch, whose hidden states the head is to be given. None stands for all.
        self.head_places: torch.Tensor | None = None
        #: Whether it has reached the first module beneath the head.
        self.is_past_head = False
        #: Whether its tokens are in a trainer's logs.
        self.is_counted = False
        self._rectangles: dict[bool, Rectangles] = {}

    @cached_property
    def spans(self) -> Spans:
        return Spans(self.layout) if self.tree is None else self.tree.spans

    def rectangles(self, device: torch.device) -> Rectangles:
        on_cpu = device.type == "cpu"
        if on_cpu not in self._rectangles:
            limit = getattr(self.config, "max_position_embeddings", None)
            self._rectangles[on_cpu] = Rectangles(self.spans, on_cpu, limit)
        return self._rectangles[on_cpu]


class _Running(threading.local):
    def __init__(self) -> None:
        # Not a default on the class, which the compiler of torch 2.11 would read in place of the thread's value.
        self.call: Call | None = None


_running = _Running()


def current_call() -> Call | None:
    """Only for code that runs once, outside the layers. A layer may be run again later, in the backward pass."""
    return _running.call


def isolated_call() -> Call | None:
    """``current_call``, unless that is run as it came."""
    return None if _running.call is None or _running.call.segments is None else _running.call


@contextmanager
def running(call: Call | None) -> Iterator[None]:
    outer, _running.call = _running.call, call
    try:
        yield
    finally:
        _running.call = outer
