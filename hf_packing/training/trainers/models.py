"""The models that a trainer holds: preparing them, and what they may leave out while it runs."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

import torch
from transformers import PreTrainedModel, Trainer

from hf_packing.compat.trainer import has_users_loss, is_compiled
from hf_packing.core.attributes import setting_all
from hf_packing.core.errors import PackingError
from hf_packing.training.isolation.behaviour import Sharing
from hf_packing.training.isolation.model_parts import unwrap
from hf_packing.training.isolation.patching.install import Installation, installation_of, uninstall
from hf_packing.training.isolation.prepare import prepare_model


class Models:
    """The policy, and any reference, teacher or reward model."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        #: Each model that has been tried, with the reason why it cannot be prepared. The policy is the last.
        self.refusals: dict[torch.nn.Module, PackingError | None] = {}
        #: False once the trainer's check of itself has failed.
        self.may_save = True

    def prepare(self, is_needed: bool) -> None:
        """Where the rows can do without, a model that cannot be prepared is left as it is."""
        policy = unwrap(self.trainer.model)
        held = {unwrap(model): model for model in self._held() if unwrap(model) is not policy}
        held[policy] = self.trainer.model
        self.refusals = {inner: self.refusals.get(inner) for inner in held if isinstance(inner, PreTrainedModel)}
        for inner in [inner for inner, refusal in self.refusals.items() if refusal is None]:
            try:
                prepare_model(held[inner])
            except PackingError as error:
                self.refusals[inner] = error
        if is_needed and (refusal := self.refusals.get(policy)) is not None:
            raise refusal

    def unprepare(self) -> None:
        for model in self.refusals:
            uninstall(model)

    @property
    def installations(self) -> list[Installation]:
        return list(filter(None, map(installation_of, self.refusals)))

    def saving(self, is_on: bool) -> AbstractContextManager[None]:
        """Padded batches are changed only while this trainer runs, and only where its check holds."""
        trainer, is_own = self.trainer, has_users_loss(self.trainer)
        is_trls = type(trainer).compute_loss.__module__.startswith("trl.") and trainer.label_smoother is None
        common = {
            "skips_unused": is_on and self.may_save,
            "rows_begin_with_prompts": is_trls and not is_own,
            "guards_padding": is_own and not is_compiled(trainer),
        }

        def sharing(chosen: Sharing) -> Sharing:
            usual = Sharing.IN_ANY_BATCH if is_on else Sharing.IN_PACKS
            return (chosen if chosen in (Sharing.ALWAYS, Sharing.NEVER) else usual) if self.may_save else Sharing.NEVER

        options = [each.options for each in self.installations]
        return setting_all((each, {"sharing": sharing(each.sharing), **common}) for each in options)

    def _held(self) -> Iterator[torch.nn.Module]:
        for value in list(vars(self.trainer).values()):
            several = value.values() if isinstance(value, Mapping) else value
            is_container = type(value) in (dict, list, tuple) and len(value) <= 64
            yield from (each for each in (several if is_container else [value]) if isinstance(each, torch.nn.Module))
