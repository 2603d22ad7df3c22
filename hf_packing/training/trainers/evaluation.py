"""Evaluation and prediction on a feed: one result for each example, and a loss that is the mean over all tokens."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput

from hf_packing.compat.trainer import shifts_labels
from hf_packing.core import columns as c
from hf_packing.core.attributes import setting
from hf_packing.core.errors import SetupError
from hf_packing.training.batches.layout import SEGMENT_IDS, Batch, Layout, segments_of
from hf_packing.training.batches.loss import LOSS_ITEMS, count_trained
from hf_packing.training.feeds.collate import IdleBatch
from hf_packing.training.feeds.feed import Feed


def evaluation_loop(
    trainer: Trainer, loop: Callable[..., EvalLoopOutput], dataloader: object, *arguments: Any, **keywords: Any
) -> EvalLoopOutput:
    if not isinstance(dataloader, Feed):
        return loop(dataloader, *arguments, **keywords)
    evaluation = _Evaluation(trainer, dataloader)
    gather = partial(recursively_apply, partial(dataloader.options.ranks.join, trainer.accelerator.gather))
    with (
        setting(trainer, prediction_step=evaluation.step, gather_function=gather, preprocess_logits_for_metrics=None),
        # Each loss is then the mean over its own batch, with Trainer and with SFTTrainer.
        setting(trainer.args, average_tokens_across_devices=False),
    ):
        output = loop(dataloader, *arguments, **keywords)
    sums = dataloader.options.ranks.gather((evaluation.loss_sum, evaluation.items, evaluation.examples))
    loss_sum, items, examples = map(sum, zip(*sums, strict=True))
    name = f"{keywords.get('metric_key_prefix', 'eval')}_loss"
    if name in output.metrics and items:
        output.metrics[name] = loss_sum / items
    return output._replace(num_samples=examples)


class _ExampleLosses(torch.Tensor):  # type: ignore[misc]
    """The trainer repeats a batch's loss for each of the loader's rows. These are one for each example already."""

    def repeat(self, *sizes: int) -> torch.Tensor:
        return _plain(self)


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
        layouts = {
            name: Layout.of(segments_of(inputs, name))
            for name in (c.INPUT_IDS, c.LABELS)
            if SEGMENT_IDS in inputs and name in inputs
        }
        if layouts and getattr(self.trainer.args, "predict_with_generate", False):
            raise SetupError("generate needs a row for each example: evaluate on buckets, with PaddingCollator")
        rows = next(len(value) for value in inputs.values() if torch.is_tensor(value))
        examples = len(layouts[c.INPUT_IDS].lengths) if layouts else rows
        items = int(inputs[LOSS_ITEMS].sum()) if LOSS_ITEMS in inputs else None
        items = count_trained(inputs, shifts_labels(self.trainer)) if items is None else items
        examples, items = (0, 0) if isinstance(inputs, IdleBatch) else (examples, items)
        loss, logits, labels = self.predict(model, inputs, *arguments, **keywords)
        if layouts:
            logits, labels = self._by_example(logits, labels, layouts)
            inputs[c.INPUT_IDS] = _padded(layouts[c.INPUT_IDS].split(inputs[c.INPUT_IDS]))
        elif logits is not None and self.preprocess is not None:
            logits = self.preprocess(logits, labels)
        if not examples:
            logits, labels, kept = recursively_apply(_without_rows, (logits, labels, dict(inputs)))
            inputs.update(kept)
        self.examples += examples
        if loss is not None:
            self.loss_sum += float(loss) * items if items else 0.0
            self.items += items
            loss = _plain(loss).expand(examples).as_subclass(_ExampleLosses)
        return loss, logits, recursively_apply(_plain, labels)

    def _by_example(self, logits: Any, labels: Any, layouts: dict[str, Layout]) -> tuple[Any, Any]:
        """The logits and the labels follow a pair's target, and a model's further outputs its source."""
        source, target = layouts[c.INPUT_IDS], layouts.get(c.LABELS, layouts[c.INPUT_IDS])

        def split(layout: Layout, values: Any, chosen: slice) -> Any:
            def of_tensor(tensor: torch.Tensor) -> torch.Tensor:
                return _padded(layout.split(tensor)[chosen]) if tensor.shape[:2] == layout.shape else tensor

            return recursively_apply(of_tensor, values)

        def results(chosen: slice) -> tuple[Any, Any]:
            if isinstance(logits, tuple):
                outputs = (split(target, logits[0], chosen), *split(source, logits[1:], chosen))
                return outputs, split(target, labels, chosen)
            return split(target, logits, chosen), split(target, labels, chosen)

        if logits is None or self.preprocess is None:
            return results(slice(None))
        # One at a time, since the logits of many examples, padded to the longest, may not fit in memory.
        reduced = [self.preprocess(*results(slice(number, number + 1))) for number in range(len(target.lengths))]
        return reduce(nested_concat, reduced), split(target, labels, slice(None))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def _padded(pieces: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(pieces, batch_first=True, padding_value=c.IGNORE)


def _without_rows(tensor: torch.Tensor) -> torch.Tensor:
    return torch.atleast_1d(tensor)[:0]
