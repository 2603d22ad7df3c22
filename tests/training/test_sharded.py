"""Under real ZeRO-3 and FSDP2, ranks stay in step and make the updates of a plain run.

Each case runs under DDP first. That bears ranks whose calls differ, so it names the fault where sharding would hang.
"""

import faulthandler
import itertools
import sys
import warnings
from functools import cache, partial
from pathlib import Path

import models
import pytest
import sharding
import stepping
import torch
from helpers import on_ranks
from models import examples, one_by_one
from oddities import ODDITIES, PAD, odd_batches, odd_on_one_rank
from sharding import accelerator_for, not_sharded, out_of_step, recording, whole_weights
from stepping import Run, classifier, differences, plain
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForMaskedLM, DataCollatorWithFlattening

import hf_packing as hp

HYBRID, RATE = "qwen3_5_text", stepping.ARGUMENTS["learning_rate"]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12, "factor": 4.0}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


def decoder(folder, name, count, **arguments):
    return plain(folder, name, examples(count), **arguments)


def sft(folder, count, **arguments):
    return stepping.sft(folder, rows=examples(count), **arguments)


def bert_classifier(folder, **arguments):
    """accelerate would shard the embeddings twice."""
    arguments.get("fsdp_config", {}).update(transformer_layer_cls_to_wrap=["BertLayer"])
    return classifier(folder, "bert", **arguments)


def trained(trainer, way):
    """With the faults of the run itself."""
    before, computed = whole_weights(trainer.model), {}

    def count(module, ids):
        if torch.is_grad_enabled():
            computed.setdefault(trainer.state.global_step, []).append(ids[0].numel())

    first = trainer.model.get_encoder() if trainer.model.config.is_encoder_decoder else trainer.model
    first.get_input_embeddings().register_forward_pre_hook(count)
    with recording() as calls:
        trainer.train()
        change, faults = before - whole_weights(trainer.model), not_sharded(trainer.model, way)
        faults |= not_sharded(trainer.ref_model, way) if getattr(trainer, "ref_model", None) else {}
        if trainer.eval_dataset is not None:
            trainer.evaluate()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry or "eval_loss" in entry]
    return Run(change, logs, list(computed.values())), faults | out_of_step(calls)


def faults_of(trainer, way, expected, max_tokens=40, divided_steps=slice(None)):
    found, faults = trained(hp.prepare(trainer, max_tokens), way)
    largest = max(map(max, found.passes[divided_steps]))
    logs = [{name: mine[name] for name in theirs} for mine, theirs in zip(found.logs, expected.logs, strict=True)]
    faults |= {} if largest <= max_tokens else {"largest pass": largest}
    return faults | differences(found._replace(logs=logs), expected)


def on_padded_batches(make, max_tokens=40, divided_steps=slice(None), **options):
    """Beside the same trainer, neither prepared nor sharded."""

    @cache
    def expected(folder):
        with sharding.ddp() as arguments:
            return trained(make(folder, **arguments, **options), "ddp")[0]

    def faults(folder, way):
        plain_run = expected(folder)
        with getattr(sharding, way)() as arguments:
            return faults_of(make(folder, **arguments, **options), way, plain_run, max_tokens, divided_steps)

    return faults


def alone(name, rows, **settings):
    """Two steps on all the rows, each of which runs by itself, and then their loss."""
    model, losses = models.tiny(name, **settings), []
    rows = [row for row in rows if set(row["labels"][1:]) != {-100}]
    start = weights = whole_weights(model)
    for _ in range(3):
        torch.nn.utils.vector_to_parameters(last := weights, model.parameters())
        _, loss, gradients = one_by_one(model, rows, shifted=name != "t5")
        weights, losses = weights - RATE * gradients, [*losses, loss]
    return Run(start - last, [{"loss": losses[0]}, {"loss": losses[1]}, {"eval_loss": losses[2]}], [])


def on_our_rows(name, rows, group=lambda rows: rows.pack(64), settings=None, **options):
    """A step is an epoch, so that it has the same examples however they are grouped."""
    sizes = {"max_steps": 2, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    expected = cache(lambda: alone(name, rows(), **settings or {}))

    def faults(folder, way):
        plain_run = expected()
        with getattr(sharding, way)() as arguments:
            model = stepping.tiny(name, **settings or {})
            trainer = plain(folder, name, group(rows()), model=model, **sizes | options | arguments)
            trainer.eval_dataset = trainer.train_dataset
            if way == "fsdp" and name == "t5":  # accelerate would part the embeddings that it ties
                for module in (*model.encoder.block, *model.decoder.block, model):
                    fully_shard(module)
            return faults_of(trainer, way, plain_run)

    return faults


def some_share_a_prefix():
    def begin_alike(row, number):
        own = row["input_ids"][:6]
        return {"input_ids": [*range(5, 15), *own], "labels": [-100] * 10 + own} if number < 4 else row

    return examples(9).map(begin_alike, with_indices=True)


def one_is_long():
    return examples(12).map(lambda row, n: {name: row[name][-8 * (n != 1) :] for name in row}, with_indices=True)


def own_loop(name, way, steps_of):
    """The change of the weights in two epochs, and the faults of the run itself."""
    with getattr(sharding, way)() as arguments:
        accelerator, model = accelerator_for(arguments), stepping.tiny(name)
        before = whole_weights(model)
        wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE))
        with recording() as calls:
            for step in steps_of(model, wrapped):
                for batch in step:
                    accelerator.backward(wrapped(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        faults = out_of_step(calls) | not_sharded(model, way)
        return Run(before - whole_weights(model), [], []), faults


def with_step_loader(name, count, collator=hp.PackedCollator, syncs_last=False):
    def steps_of(model, wrapped):
        loader = hp.StepLoader(examples(count), collator(model), batch_size=count, max_tokens=24)
        return (step.sync_last(wrapped) if syncs_last else step for _ in range(2) for step in loader)

    def faults(folder, way):
        expected = alone(name, examples(count))._replace(logs=[])
        found, faults = own_loop(name, way, steps_of)
        return faults | differences(found, expected)

    return faults


def with_a_prepared_model(folder, way):
    def steps_of(model, wrapped, is_prepared=True):
        hp.prepare(model, share_prefixes=True) if is_prepared else None
        return ([batch] for batch in odd_batches())

    expected, _ = own_loop(HYBRID, "ddp", partial(steps_of, is_prepared=False))
    found, faults = own_loop(HYBRID, way, steps_of)
    return faults | differences(found, expected)


def with_deepspeeds_own_loop(folder, way):
    """Its usual loop asks for a step after each batch."""
    import deepspeed

    expected = alone("llama", examples(7))._replace(logs=[])
    with sharding.zero() as arguments:
        model, config = stepping.tiny("llama"), arguments["deepspeed"] | sharding.SIZES | {"train_batch_size": 2}
        before, optimizer = whole_weights(model), torch.optim.SGD(model.parameters(), RATE)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        loader = hp.StepLoader(examples(7), hp.PackedCollator(engine), batch_size=7, max_tokens=24)
        for step in itertools.chain(loader, loader):
            for batch in step.sync_last(engine):
                engine.backward(engine(**batch).loss)
                engine.step()
        return not_sharded(model, way) | differences(Run(before - whole_weights(model), [], []), expected)


def calls_of_a_prepared_model(name, head, folder, way):
    """With labels and without, in training and not, and on another collator's packs, of which one is one example."""
    faults, rank = {}, torch.distributed.get_rank()
    flat = dict(DataCollatorWithFlattening()(examples(3).to_list()[: 3 - 2 * rank]))
    batches = dict(zip(ODDITIES, odd_batches(), strict=False)) | ({} if head else {"flattened": flat})
    for share in (None, True) if name == HYBRID else (None,):
        model = hp.prepare(models.tiny(name, head=head, pad_token_id=PAD), share_prefixes=share)
        for (oddity, batch), has_labels, training in itertools.product(batches.items(), *[(True, False)] * 2):
            labels = (torch.zeros(3, dtype=torch.long) if head else batch["labels"]) if has_labels else None
            with recording() as calls, torch.set_grad_enabled(training):
                model.train(training)(**batch | {"labels": labels})
            faults |= {f"{oddity}, {share=}, {has_labels=}, {training=}": n for n in out_of_step(calls).values()}
    return faults


def evaluation_of_an_unpadded_model(folder, way):
    """It makes a call for each length, which DDP bears in evaluation and sharding does not."""
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model("convbert", embedding_size=32, **models.SIZES))
    batch = hp.PackedCollator(model)(examples(3, "masked").to_list())
    for module in (*model.convbert.encoder.layer, model):
        fully_shard(module)
    try:
        with torch.no_grad():
            model(**batch)
    except hp.IsolationError as error:
        return {} if "out of step" in str(error) else {"refused with": str(error)}
    return {"refused": False}


def odd(make, oddities=tuple(ODDITIES)):
    """The second step has nothing that would keep its batches."""
    return on_padded_batches(partial(odd_on_one_rank, make, oddities), 24, slice(1, 2))


CHECKPOINTED = {"activation_checkpointing": True}
REENTRANT = CHECKPOINTED | {"activation_checkpointing_kwargs": {"use_reentrant": True}}
SHARDED = {
    "packs, hybrid, checkpointed, some share a prefix": on_our_rows(HYBRID, some_share_a_prefix, **CHECKPOINTED),
    "packs, padded groups, an idle batch": on_our_rows("bloom", partial(examples, 14)),
    "packs, padded groups, reentrant, one example": on_our_rows("bloom", partial(examples, 1), **REENTRANT),
    "packs, pairs": on_our_rows("t5", partial(examples, 4, "target"), lambda rows: rows.pack(40, max_target_length=40)),
    "packs, one example past LongRoPE's limit": on_our_rows(
        "llama", one_is_long, settings={"rope_parameters": LONG_ROPE, "max_position_embeddings": 48}
    ),
    "buckets, the first batch idle": on_our_rows("llama", partial(examples, 4), lambda rows: rows.bucket(batch_size=4)),
    "padded, hybrid": odd(partial(decoder, name=HYBRID), list(ODDITIES)[:4]),
    "padded, classifier in groups": odd(bert_classifier, ["left padding", "no labels"]),
    "padded, sft, a pass without labels": odd(sft, ["no labels", "a shared prefix"]),
    "padded, dpo": on_padded_batches(stepping.dpo, max_steps=2),
    "padded, grpo": on_padded_batches(stepping.online, gradient_accumulation_steps=1, max_completion_length=3),
    "own loop, prepared model": with_a_prepared_model,
    "StepLoader, hybrid": with_step_loader(HYBRID, 5),
    "StepLoader, padded, sync_last": with_step_loader(
        "llama", 7, lambda model: hp.PaddingCollator(model.config), syncs_last=True
    ),
}
HEAD = "SequenceClassification"
#: The recorded calls stand for the sharded runs, which take longer.
RECORDED = {
    **{f"padded, {name}": odd(partial(decoder, name=name)) for name in ("llama", "bloom", "mamba2")},
    **{f"padded, {name} classifier": odd(partial(classifier, name=name)) for name in ("llama", "bloom")},
    **{
        f"own loop, {name} {head}": partial(calls_of_a_prepared_model, name, head)
        for name, head in [(HYBRID, None), ("bloom", None), (HYBRID, HEAD), ("bert", HEAD), ("bloom", HEAD)]
    },
}
CASES = {name: (faults, ["ddp", "fsdp", "zero"]) for name, faults in SHARDED.items()}
CASES |= {name: (faults, ["ddp"]) for name, faults in RECORDED.items()}
CASES["StepLoader, DeepSpeed's own loop"] = (with_deepspeeds_own_loop, ["zero"])
CASES["evaluation, unpadded, refused"] = (evaluation_of_an_unpadded_model, ["fsdp"])


def on_a_rank(folder):
    warnings.filterwarnings("error", "hf_packing has switched|this trainer keeps")
    results = {name: {} for name in CASES}
    for name, (faults, ways) in CASES.items():
        for way in ways:
            print(name, way, file=sys.stderr)
            faulthandler.dump_traceback_later(60, exit=True)  # ranks that are out of step may hang
            results[name][way] = faults(folder, way)
            if "calls of the ranks" in results[name][way]:
                break
    return results


#: `scripts/test` fills it. Only these ranks have it on their path, since accelerate imports DeepSpeed where it can.
DEEPSPEED = Path(sys.prefix, "deepspeed")
ON_RANKS = """
    sys.path.append({deepspeed!r})
    os.environ |= {{"DS_ACCELERATOR": "cpu", "PATH": os.environ["PATH"] + os.pathsep + {deepspeed!r} + "/bin"}}
    from training import test_sharded

    results = test_sharded.on_a_rank({folder!r})
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    assert DEEPSPEED.exists(), "run scripts/test, which installs DeepSpeed"
    return on_ranks(ON_RANKS.format(deepspeed=str(DEEPSPEED), folder=str(tmp_path_factory.mktemp("runs"))))


@pytest.mark.parametrize("name", CASES)
def test_ranks_stay_in_step_and_make_the_plain_update(ranks, name):
    for results in ranks:
        assert results[name] == {way: {} for way in CASES[name][1]}
