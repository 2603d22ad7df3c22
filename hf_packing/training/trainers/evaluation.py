"""Evaluation and prediction on a feed: one result for each example, and a loss that is the mean over all tokens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput

from hf_packing.compat.trainer import hooks_of, is_overridden, override, shifts_labels
from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.training.collators.rows import Batch
from hf_packing.training.feeds.batches import IdleBatch, Spans, has_token_labels
from hf_packing.training.feeds.feed import Feed
from hf_packing.training.isolation.tensors import plain


def evaluate_by_example(trainer: Trainer) -> None:
    if not is_overridden(trainer, "evaluation_loop"):
        override(trainer, "evaluation_loop", partial(_evaluation_loop, trainer))


def _evaluation_loop(
    trainer: Trainer, loop: Callable[..., EvalLoopOutput], dataloader: object, *arguments: Any, **keywords: Any
) -> EvalLoopOutput:
    if not isinstance(dataloader, Feed):
        return loop(dataloader, *arguments, **keywords)
    evaluation = _Evaluation(trainer, dataloader)
    with ExitStack() as changes:
        changes.enter_context(_set_for_now(trainer, "prediction_step", evaluation.step))
        changes.enter_context(_set_for_now(trainer, "gather_function", partial(recursively_apply, evaluation.gather)))
        changes.enter_context(_set_for_now(trainer, "preprocess_logits_for_metrics", None))
        # Each loss is then the mean over its own batch, with Trainer and with SFTTrainer.
        changes.enter_context(_set_for_now(trainer.args, "average_tokens_across_devices", False))
        output = loop(dataloader, *arguments, **keywords)
    sums = dataloader.options.ranks.gather((evaluation.loss_sum, evaluation.items, evaluation.examples))
    loss_sum, items, examples = map(sum, zip(*sums, strict=True))
    name = f"{keywords.get('metric_key_prefix', 'eval')}_loss"
    if name in output.metrics and items:
        output.metrics[name] = loss_sum / items
    return output._replace(num_samples=examples)


@contextmanager
def _set_for_now(owner: object, name: str, value: object) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


class _ExampleLosses(torch.Tensor):  # type: ignore[misc]
    """The trainer repeats a batch's loss for each of the loader's rows. These are one for each example already."""

    def repeat(self, *sizes: int) -> torch.Tensor:
        return plain(self)


class _Evaluation:
    """One run through a feed."""

    def __init__(self, trainer: Trainer, feed: Feed) -> None:
        self.trainer = trainer
        self.feed = feed
        self.predict = trainer.prediction_step
        self.preprocess = trainer.preprocess_logits_for_metrics
        self.loss_sum = 0.0
        self.items = self.examples = 0

    def step(self, model: torch.nn.Module, inputs: Batch, *arguments: Any, **keywords: Any) -> tuple[Any, Any, Any]:
        spans = self.feed.current.spans if self.feed.current else {}
        if spans and getattr(self.trainer.args, "predict_with_generate", False):
            raise SetupError("generate needs a row for each example: evaluate on buckets, with PaddingCollator")
        shapes = {name: inputs[name].shape for name in spans}
        rows = next(len(value) for value in inputs.values() if torch.is_tensor(value))
        examples = 0 if isinstance(inputs, IdleBatch) else len(spans[c.INPUT_IDS]) if spans else rows
        items = self._items(inputs) if has_token_labels(inputs) else examples
        loss, logits, labels = self.predict(model, inputs, *arguments, **keywords)
        if spans:
            logits, labels = self._by_example(logits, labels, spans, shapes)
            inputs[c.INPUT_IDS] = _padded(_pieces(plain(inputs[c.INPUT_IDS]), spans[c.INPUT_IDS]))
        elif logits is not None and self.preprocess is not None:
            logits = self.preprocess(logits, labels)
        if not examples:
            logits, labels, kept = recursively_apply(_without_rows, (logits, labels, dict(inputs)))
            inputs.update(kept)
        self.examples += examples
        if loss is not None:
            self.loss_sum += float(loss) * items if items else 0.0
            self.items += items
            loss = plain(loss).expand(examples).as_subclass(_ExampleLosses)
        return loss, logits, recursively_apply(plain, labels)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """The ranks have different numbers of rows."""
        ranks, rows = self.feed.options.ranks, torch.atleast_1d(rows)
        if ranks.processes == 1:
            return rows
        counts = ranks.poll(len(rows))
        padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        of_ranks = self.trainer.accelerator.gather(padded).unflatten(0, (ranks.processes, max(counts)))
        return torch.cat([each[:count] for each, count in zip(of_ranks[:: ranks.together], counts, strict=True)])

    def _items(self, batch: Batch) -> int:
        """The number of things over which the batch's loss is a mean."""
        hooks = hooks_of(self.trainer)
        labels = (batch if hooks is None else hooks.items_of(batch))[c.LABELS]
        return int(((labels[:, 1:] if shifts_labels(self.trainer) else labels) != c.IGNORE).sum())

    def _by_example(
        self, logits: Any, labels: Any, spans: dict[str, Spans], shapes: dict[str, torch.Size]
    ) -> tuple[Any, Any]:
        """The logits and the labels follow a pair's target, and a model's further outputs its source."""
        main = c.LABELS if c.LABELS in spans else c.INPUT_IDS

        def split(name: str, values: Any, number: int | None = None) -> Any:
            def of_tensor(tensor: torch.Tensor) -> torch.Tensor:
                if tensor.shape[:2] != shapes[name]:
                    return tensor
                return _padded(_pieces(tensor, spans[name] if number is None else spans[name][number : number + 1]))

            return recursively_apply(of_tensor, values)

        def outputs(number: int | None) -> Any:
            if isinstance(logits, tuple):
                return (split(main, logits[0], number), *split(c.INPUT_IDS, logits[1:], number))
            return split(main, logits, number)

        if logits is None or self.preprocess is None:
            return outputs(None), split(main, labels)
        # One at a time, since the logits of many examples, padded to the longest, may not fit in memory.
        results = [self.preprocess(outputs(number), split(main, labels, number)) for number in range(len(spans[main]))]
        return reduce(nested_concat, results), split(main, labels)


def _pieces(tensor: torch.Tensor, spans: Spans) -> list[torch.Tensor]:
    flat = tensor.flatten(0, 1)
    return [flat[start : start + length] for start, length in spans]


def _padded(pieces: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(pieces, batch_first=True, padding_value=c.IGNORE)


def _without_rows(tensor: torch.Tensor) -> torch.Tensor:
    return torch.atleast_1d(tensor)[:0]
