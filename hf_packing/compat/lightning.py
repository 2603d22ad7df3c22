"""The private names of Lightning that this library uses. ``tests/training/test_loops.py`` runs them all."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hf_packing.core.attributes import setting


def own_dealer(dataloader: object) -> Any:
    """A ``StepLoader``, or a loader's batch sampler if that is ours. Each is its own ``sampler``."""
    candidates = (dataloader, getattr(dataloader, "batch_sampler", None))
    return next((each for each in candidates if each is not None and getattr(each, "sampler", None) is each), None)


def ranks_to_deal_to(connector: Any, dataloader: object) -> tuple[int, int] | None:
    """Their number and this one's, if Lightning would divide the loader among them."""
    if not connector._requires_distributed_sampler(dataloader):
        return None
    ranks = connector.trainer.distributed_sampler_kwargs
    return ranks["num_replicas"], ranks["rank"]


def without_distributed_sampler(trainer: Any) -> AbstractContextManager[None]:
    return setting(trainer._accelerator_connector, use_distributed_sampler=False)


def load_fit_loop(load: Callable[..., None], loop: Any, state_dict: Any) -> None:
    """``estimated_stepping_batches`` starts the loaders early, and Lightning would then never give them their state."""
    load(loop, state_dict)
    if loop._combined_loader is not None and any(
        own_dealer(each) is not None for each in loop._combined_loader.flattened
    ):
        loop._combined_loader = None
