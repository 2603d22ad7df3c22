"""`StepLoader` and the samplers on real ranks, and under accelerate and Lightning.

Starting a process takes longer than any case, so each function here runs in the same few sets of processes.
"""

import functools
import itertools
import json
from pathlib import Path

import pytest
import torch
import vision
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from datasets import Dataset
from helpers import numbered, on_ranks, random_lengths
from models import examples, gradients, one_by_one, tiny
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers.distributed import DistributedConfig

import hf_packing as hp

LENGTHS = random_lengths(60, 30, shortest=2)
ROWS = numbered(LENGTHS)
SAMPLERS = {
    "packs": lambda **ranks: hp.PackSampler(LENGTHS, 64, **ranks),
    "buckets": lambda **ranks: hp.BucketSampler(LENGTHS, batch_size=7, **ranks),
}
SOURCES = {
    "dataset": lambda: ROWS,
    "stream": lambda: hp.shuffle(ROWS.to_iterable_dataset(3)),
    "mixture": lambda: hp.mix(
        {name: hp.shuffle(ROWS.shard(2, n).to_iterable_dataset(2)) for n, name in enumerate("ab")},
        {"a": 1, "b": 2},
        max_passes=1,
    ),
}
ROW_OF = {ids[0]: number for number, ids in enumerate(ROWS["input_ids"])}


def place():
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def rows_in(step):
    """Those that are trained."""
    firsts = [batch["input_ids"][batch["position_ids"] == 0] for batch in step if (batch["labels"] != -100).any()]
    return [ROW_OF[token] for tokens in firsts for token in tokens.tolist()]


def step_loader(source):
    return hp.StepLoader(SOURCES[source](), hp.PackedCollator(tiny("llama").config), batch_size=8, max_tokens=40)


def gradient_errors(folder):
    """For each case: how far the averaged gradient is from that of the examples one by one, and the passes."""
    found = {}
    cases = [("llama", "tokens", 9), ("llama", "tokens", 1), ("qwen3_5_text", "tokens", 5), ("t5", "target", 5)]
    for (name, labels, count), how in itertools.product(cases, ["packed", "padded", "sharded"]):
        model, rows = tiny(name), examples(count, labels)
        _, loss, expected = one_by_one(model, rows, shifted=labels == "tokens")
        collator = (
            hp.PaddingCollator(model.config, paired=name == "t5") if how == "padded" else hp.PackedCollator(model)
        )
        syncs = []
        if how == "sharded":
            mesh = distributed.init_device_mesh("cpu", (place()[1],))
            for module in (*(model.model.layers if name != "t5" else ()), model):
                fully_shard(module, mesh=mesh)
            model.set_all_reduce_hook(syncs.append)
        else:
            model = torch.nn.parallel.DistributedDataParallel(model)
            model.register_comm_hook(syncs, lambda seen, bucket: seen.append(1) or allreduce_hook(None, bucket))
        (step,), total = hp.StepLoader(rows, collator, batch_size=9, max_tokens=24), torch.zeros(())
        for batch in step.sync_last(model):
            (part := model(**batch).loss).backward()
            total += part.detach() / place()[1]
        distributed.all_reduce(total)
        whole = [weight.grad.full_tensor() if how == "sharded" else weight.grad for weight in model.parameters()]
        error = (torch.cat([each.flatten() for each in whole]) - expected).abs().max().item()
        found[f"{name} {count} {how}"] = [error, abs(total.item() - loss), len(step), len(syncs)]
    return found


def image_error(folder):
    """Some passes have no image, and are given a blank one."""
    model, processor = vision.model_for("qwen2_vl"), vision.processor_for("qwen2_vl")
    rows = Dataset.from_list(vision.CHATS).encode(hp.ChatTemplate(processor))
    collator = hp.PackedCollator(model, processor)
    model(**collator(rows.to_list())).loss.backward()
    expected, model = gradients(model), torch.nn.parallel.DistributedDataParallel(model)
    (step,) = hp.StepLoader(rows, collator, 5, max_tokens=max(map(len, rows["input_ids"])))
    for batch in step:
        model(**batch).loss.backward()
    return (gradients(model) - expected).abs().max().item()


def tensor_parallel_error(folder):
    """The processes that share a model get the same batches."""
    model, rows = tiny("llama"), examples(6)
    loss = one_by_one(model, rows, shifted=True)[1]
    model.save_pretrained(f"{folder}/model")
    distributed.barrier()
    model = type(model).from_pretrained(f"{folder}/model", distributed_config=DistributedConfig(tp_size=2))
    (step,) = hp.StepLoader(rows, hp.PackedCollator(model), 6, max_tokens=40)
    return abs(sum(model(**batch).loss.item() for batch in step) - loss)


def idle_classifier_error(folder):
    model, row = tiny("bert", head="SequenceClassification"), {"input_ids": [5, 6, 7], "label": 1}
    collator = hp.PackedCollator(model)
    model(**collator([row])).loss.backward()
    expected, model = gradients(model), torch.nn.parallel.DistributedDataParallel(model)
    ((batch,),) = hp.StepLoader([row], collator, 4)
    model(**batch).loss.backward()
    return (gradients(model) - expected).abs().max().item()


def refusals(folder):
    collator, (rank, ranks), found = hp.PackedCollator(tiny("llama").config), place(), []
    sampler = SAMPLERS["packs"](num_replicas=ranks + 1)
    dispatching = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    for attempt in (
        lambda: list(hp.StepLoader(ROWS.shard(ranks, rank), collator, 4)),
        lambda: list(hp.StepLoader(ROWS, collator, 4, seed=rank)),
        lambda: Accelerator(cpu=True).prepare(DataLoader(range(60), batch_sampler=sampler)),
        lambda: dispatching.prepare(DataLoader(range(60), batch_sampler=sampler)),
    ):
        with pytest.raises(hp.SetupError) as error:
            attempt()
        found.append(str(error.value))
    return found


def in_accelerate(folder, name, resume=None):
    """Two epochs, with a checkpoint after each step and after the first epoch. A step is the numbers of its rows."""
    kind, _, how = name.partition(" ")
    config = DataLoaderConfiguration(use_stateful_dataloader=how == "stateful")
    accelerator, steps = Accelerator(cpu=True, dataloader_config=config), []
    if kind in SOURCES:
        loader = state = accelerator.prepare(step_loader(kind))
    else:
        state = SAMPLERS[kind](**dict(zip(("rank", "num_replicas"), place(), strict=True)) if how == "ranks" else {})
        workers = 2 if how == "workers" and not resume else 0
        loader = accelerator.prepare(DataLoader(range(60), batch_sampler=state, num_workers=workers))
    accelerator.register_for_checkpointing(state)
    if resume:
        accelerator.load_state(f"{folder}/{name}/{resume}")
    while state.epoch < 2:
        for step in loader:
            steps.append(rows_in(step) if kind in SOURCES else step.tolist())
            if not resume and len(steps) == 3:
                accelerator.save_state(f"{folder}/{name}/step")
        if not resume and state.epoch == 1:
            accelerator.save_state(f"{folder}/{name}/epoch")
    accelerator.wait_for_everyone()
    return steps


def in_lightning(folder, name, resume=None):
    """The same. With `last`, it resumes from a checkpoint after the first epoch's last step."""
    import lightning

    kind, _, how = name.partition(" ")
    steps, ranks = [], place()[1]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def configure_optimizers(self):
            if how == "ranks" or kind == "dataset":
                assert self.trainer.estimated_stepping_batches > 0  # which starts the loader before it has its state
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, step):
            steps.append(rows_in(step) if kind in SOURCES else step.tolist())
            return self.layer(torch.ones(1)).sum()

        def on_train_batch_end(self, *arguments):
            if not resume and self.current_epoch == 0 and (len(steps) == 3 or self.trainer.is_last_batch):
                self.trainer.save_checkpoint(f"{folder}/{name}/{'last' if self.trainer.is_last_batch else 'step'}.ckpt")

        def on_train_epoch_end(self):
            if not resume and self.current_epoch == 0:
                self.trainer.save_checkpoint(f"{folder}/{name}/epoch.ckpt")

    if kind in SOURCES:
        loader = step_loader(kind)
    else:
        sampler = SAMPLERS[kind](**dict(zip(("rank", "num_replicas"), place(), strict=True)) if how == "ranks" else {})
        loader = DataLoader(range(60), batch_sampler=sampler, num_workers=1 if how == "workers" else 0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=ranks, max_epochs=2, max_steps=99 if kind != "stream" else -1, **quiet
    )
    trainer.fit(Module(), loader, ckpt_path=resume and f"{folder}/{name}/{resume}.ckpt")
    return steps


NAMES = [*SOURCES, "packs", "packs ranks", "buckets workers", "buckets ranks"]
RUNS = [("in_accelerate", name) for name in (*NAMES, "packs stateful")] + [("in_lightning", name) for name in NAMES]
ERRORS = [image_error, tensor_parallel_error, idle_classifier_error]
POINTS = {"in_accelerate": ["step", "epoch"], "in_lightning": ["step", "last", "epoch"]}


def run_all(folder, is_first):
    """The first set of processes runs each case unbroken. Every set resumes each of those."""
    found = {check.__name__: check(folder) for check in (gradient_errors, refusals, *ERRORS) if is_first}
    for loop, name in RUNS:
        for resume in [None] * is_first + POINTS[loop]:
            found[f"{loop} {name} {resume}"] = globals()[loop](folder, name, resume)
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("loops"))

    @functools.cache
    def on(ranks):
        program = f"""
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    from test_loops import run_all
    results = run_all({folder!r}, is_first=ranks == 2)
    """
        return on_ranks(program, ranks)

    on(2)
    return on


def steps_of(results, key):
    return [sorted(itertools.chain(*parts)) for parts in zip(*(each[key] for each in results), strict=True)]


def test_ranks_have_the_gradient_of_the_steps_mean_and_sync_once(results):
    first, second = (each["gradient_errors"] for each in results(2))
    for case, (gradient_error, loss_error, passes, syncs) in first.items():
        assert gradient_error < 2e-5 and loss_error < 1e-4 and syncs == 1 and passes == second[case][2], case
    assert first["llama 9 packed"][2] > 1


@pytest.mark.parametrize("error", ERRORS)
def test_ranks_match_one_process(results, error):
    assert all(each[error.__name__] < 2e-5 for each in results(2))


def test_what_ranks_refuse(results):
    causes = [
        "differ in their all rows",
        "differ in their seed",
        "leave out num_replicas",
        "leave out dispatch_batches",
    ]
    for each in results(2):
        assert [cause in message for cause, message in zip(causes, each["refusals"], strict=True)] == [True] * 4


@pytest.mark.parametrize(("loop", "name"), RUNS)
@pytest.mark.parametrize("ranks", [2, 1])
def test_every_example_once_in_each_epoch_also_after_a_resume(results, loop, name, ranks):
    whole = steps_of(results(2), f"{loop} {name} None")
    first, second = whole[: len(whole) // 2], whole[len(whole) // 2 :]
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == list(range(60)) and first != second
    for point in POINTS[loop]:
        resumed, rest = steps_of(results(ranks), f"{loop} {name} {point}"), whole[3:] if point == "step" else second
        assert sorted(itertools.chain(*resumed)) == sorted(itertools.chain(*rest)), point
        assert resumed == rest or (ranks != 2 and name != "dataset"), point


def test_skipping_batches_keeps_the_epoch_and_the_count():
    sampler, plain = SAMPLERS["packs"](), SAMPLERS["packs"]()
    loader = skip_first_batches(Accelerator(cpu=True).prepare(DataLoader(range(60), batch_sampler=sampler)), 2)
    loader.set_epoch(3), plain.set_epoch(3)
    assert next(iter(loader)).tolist() == list(plain)[2]
    assert json.dumps(sampler.state_dict()).endswith('"epoch": 3, "yielded": 3}')
