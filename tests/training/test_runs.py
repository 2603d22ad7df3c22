"""A prepared trainer on a Dataset, a stream and a mixture: every example once, an exact resume, and its logs."""

import itertools
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from helpers import chat, on_disk, on_ranks, without_patches, word_tokenizer
from models import examples, tiny
from runs import ARGUMENTS, DATA, ROWS, losses_of, trained_examples, trainer_for
from transformers import Trainer, TrainingArguments

import hf_packing as hp

EXAMPLES = sorted(ROWS["input_ids"])


def assert_each_once_before_any_twice(steps, expected=EXAMPLES):
    """Steps are lists of examples. Returns the number of whole passes."""
    seen = Counter()
    for step in steps:
        seen.update(map(tuple, step))
        counts = [seen[tuple(ids)] for ids in expected]
        assert max(counts) - min(counts) <= 1
    return min(counts)


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize("sft", [False, True])
def test_a_resumed_run_has_the_losses_of_the_unbroken_one(tmp_path, name, sft):
    unbroken = trainer_for(name, tmp_path, sft=sft)
    unbroken.train()
    for step in (4, 8, 12):
        resumed = trainer_for(name, tmp_path / "again", sft=sft)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert losses_of(resumed) == losses_of(unbroken)
        assert resumed.state.log_history[-2].get("share/a") == unbroken.state.log_history[-2].get("share/a")


RUN = """
    import contextlib, pathlib, signal
    from runs import losses_of, trained_examples, trainer_for
    from transformers import TrainerCallback

    class Kill(TrainerCallback):
        def on_step_end(self, args, state, control, **more):
            if state.global_step == 7 and name != {names}[-1]:
                raise KeyboardInterrupt
            if state.global_step == 7:
                os.kill(os.getpid(), signal.SIGKILL)

    folder, results = pathlib.Path({folder!r}), {{}}
    for name in {names}:
        trainer = trainer_for(name, folder / name, dataloader_num_workers=2, max_steps=12, save_steps=5)
        with trained_examples(trainer) as steps, contextlib.suppress(KeyboardInterrupt):
            if {kill}:
                trainer.add_callback(Kill())
            trainer.train(resume_from_checkpoint={resume})
        results[name] = {{"losses": losses_of(trainer), "steps": steps, "log": trainer.state.log_history[-2]}}
"""


@pytest.fixture(scope="module")
def unbroken_runs(tmp_path_factory):
    return on_ranks(RUN.format(folder=str(tmp_path_factory.mktemp("runs")), names=list(DATA), kill=False, resume=None))


@pytest.mark.parametrize("name", DATA)
def test_two_ranks_train_each_example_once_before_any_twice(unbroken_runs, name):
    first, second = (results[name] for results in unbroken_runs)
    steps = [mine + theirs for mine, theirs in zip(first["steps"], second["steps"], strict=True)]
    assert np.isfinite(first["losses"]).all() and first["losses"] == second["losses"]
    if name == "mixture":  # its packs are in a random order, and hold rows of the next pass of the smaller source
        assert first["log"]["share/a"] == pytest.approx(0.5, abs=0.05)
        assert {tuple(ids) for step in steps for ids in step} == set(map(tuple, EXAMPLES))
    else:
        assert assert_each_once_before_any_twice(steps) >= 2
    assert sum(not step for step in first["steps"] + second["steps"]) <= 6  # idle only at the end of a pass


def test_two_ranks_with_workers_are_killed_and_resumed(tmp_path, unbroken_runs):
    program = {"folder": str(tmp_path), "names": list(DATA)}
    on_ranks(RUN.format(**program, kill=True, resume=None), dies_of=signal.SIGKILL)
    resumed = on_ranks(RUN.format(**program, kill=False, resume=True))
    for (again, unbroken), name in itertools.product(zip(resumed, unbroken_runs, strict=True), DATA):
        assert again[name]["losses"] == unbroken[name]["losses"]
        assert again[name]["steps"] == unbroken[name]["steps"][-len(again[name]["steps"]) :]


def test_other_workers_end_the_pass_with_the_same_batches(tmp_path):
    unbroken = trainer_for("stream", tmp_path, max_steps=8, save_steps=2, dataloader_num_workers=3)
    unbroken.train()
    for workers, step in [(0, 2), (2, 2), (4, 4)]:
        resumed = trainer_for("stream", tmp_path / "again", max_steps=8, dataloader_num_workers=workers)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert losses_of(resumed) == losses_of(unbroken)


def test_a_trainer_that_finds_its_batch_size_resumes(tmp_path):
    unbroken, resumed = (trainer_for("dataset", tmp_path, max_steps=6, auto_find_batch_size=True) for _ in range(2))
    unbroken.train(), resumed.train(str(tmp_path / "checkpoint-4"))
    assert losses_of(resumed) == losses_of(unbroken)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("dataset", {"per_device_train_batch_size": 3}, "batch size"),
        ("dataset", {"data_seed": 1}, "seed"),
        ("dataset", {"train_sampling_strategy": "sequential"}, "order"),
    ],
)
def test_a_resume_that_would_not_be_exact_is_refused(tmp_path, name, change, cause):
    trainer_for(name, tmp_path, max_steps=4).train()
    with pytest.raises(hp.SetupError, match=cause):
        trainer_for(name, tmp_path, **change).train(True)
    trainer_for(name, tmp_path, max_steps=5, ignore_data_skip=True, **change).train(True)


def test_a_checkpoint_of_another_stream_or_without_a_state_is_refused(tmp_path):
    trainer_for("stream", tmp_path, max_steps=4).train()
    other = trainer_for("stream", tmp_path)
    other.train_dataset = ROWS.shuffle(seed=1).to_iterable_dataset(5).pack(40, buffer_size=16)
    with pytest.raises(hp.SetupError, match="other rows"):
        other.train(True)
    (tmp_path / "checkpoint-4/hf_packing_data_0.json").unlink()
    with pytest.raises(hp.SetupError, match="holds no state of the data"):
        trainer_for("stream", tmp_path).train(True)


def trained_on(data, folder, **arguments):
    trainer = trainer_for("stream", folder, **{"max_steps": 8, **arguments})
    trainer.train_dataset = data
    return trainer


@pytest.mark.parametrize("wrap", [lambda packs: packs, list])
def test_a_dataset_that_changed_after_its_first_rows_is_refused(tmp_path, wrap):
    packs = ROWS.pack(40)
    trained_on(wrap(packs), tmp_path, max_steps=4).train()
    swapped = packs.select([*range(10), 11, 10, *range(12, len(packs))])
    edited = packs.map(lambda pack, n: {"input_ids": [*pack["input_ids"][:-1], 1]} if n == 11 else pack, True)
    for other in (swapped, edited):
        with pytest.raises(hp.SetupError, match=r"other rows.*date="):
            trained_on(wrap(other), tmp_path).train(True)
    trained_on(wrap(on_disk(packs, tmp_path / "moved")), tmp_path).train(True)


@pytest.mark.parametrize("arguments", [{}, {"dataloader_num_workers": 1, "hub_strategy": "checkpoint"}])
def test_a_stream_that_changed_before_its_place_is_refused(tmp_path, arguments):
    def stream(rows):
        return rows.to_iterable_dataset().map(dict).pack(40, buffer_size=16)

    rows = examples(200)
    trained_on(stream(rows), tmp_path, max_steps=4, **arguments).train()
    shutil.rmtree(tmp_path / "_hf_packing", ignore_errors=True)
    with pytest.raises(hp.SetupError, match="other rows"):
        trained_on(stream(rows.select([*range(10), *range(40, 200)])), tmp_path, **arguments).train(True)


@pytest.mark.parametrize("method", ["map", "encode"])
def test_a_streams_template_keeps_its_day_and_its_limit(tmp_path, monkeypatch, method):
    def stream(day, **options):
        monkeypatch.setattr("hf_packing.templates.chat.options.todays_date", lambda: f"2026-01-{day}")
        source = '{{ strftime_now("%d") }} {% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}'
        source += "{{ 'assistant ' if add_generation_prompt }}"
        template = hp.ChatTemplate(word_tokenizer([*"a123", "user", "assistant"]), chat_template=source, **options)
        chats = Dataset.from_list([chat("a", "a" * (1 + n % 9)) for n in range(30)])
        return getattr(chats.to_iterable_dataset(), method)(template).pack(40, buffer_size=8)

    unbroken = trained_on(stream(11), tmp_path, max_steps=12)
    unbroken.train()
    for day, step in [(12, "checkpoint-4"), (13, "12/checkpoint-8")]:
        resumed = trained_on(stream(day), tmp_path / str(day), max_steps=12)
        resumed.train(str(tmp_path / step))
        assert losses_of(resumed) == losses_of(unbroken)
    with pytest.raises(hp.SetupError, match="max_length"):
        trained_on(stream(11, max_length=39), tmp_path).train(str(tmp_path / "checkpoint-4"))


def test_a_later_epoch_that_began_on_the_stored_packs_ends_on_them(tmp_path):
    with without_patches():
        unbroken = hp.unprepare(trainer_for("dataset", tmp_path, max_steps=15, save_steps=3))
        hp.prepare(unbroken.model), unbroken.train()
    resumed = trainer_for("dataset", tmp_path / "again", max_steps=15, save_steps=3)
    resumed.train(str(tmp_path / "checkpoint-9"))
    again = trainer_for("dataset", tmp_path / "third", max_steps=15)
    again.train(str(tmp_path / "again/checkpoint-12"))
    assert losses_of(again) == losses_of(resumed) == pytest.approx(losses_of(unbroken), abs=1e-5)


@pytest.mark.parametrize("name", ["dataset", "stream"])
def test_a_checkpoint_without_a_state_names_the_cause(tmp_path, name):
    trainer_for(name, tmp_path / "model", max_steps=9, save_steps=9, save_only_model=True).train()
    with pytest.raises(hp.SetupError, match="saved with save_only_model=True"):
        trainer_for(name, tmp_path / "model").train(True)
    trainer_for(name, tmp_path, max_steps=9, save_steps=9).train()
    (tmp_path / "checkpoint-9/hf_packing_data_0.json").unlink()
    with pytest.raises(hp.SetupError, match="the file was removed"):
        trainer_for(name, tmp_path).train(True)


@pytest.mark.parametrize("name", ["stream", "repeated", "mixture"])
def test_no_tokens_leave_with_a_checkpoint_that_is_uploaded(tmp_path, name):
    def holds_tokens(folder):
        return any("/////" in path.read_text() for path in folder.rglob("hf_packing_data_*"))  # Arrow, in base64

    options = {"hub_strategy": "checkpoint", "save_total_limit": 2, "dataloader_num_workers": 2}
    unbroken = trainer_for(name, tmp_path / "run", **options)
    unbroken.train()
    (beside,) = (tmp_path / "run").glob("_*")  # which Trainer does not upload
    assert holds_tokens(beside) and not holds_tokens(tmp_path / "run/checkpoint-12")
    assert len(list(beside.iterdir())) <= 3
    downloaded = shutil.copytree(tmp_path / "run/checkpoint-12", tmp_path / "elsewhere/last-checkpoint")
    for checkpoint in (tmp_path / "run/checkpoint-12", downloaded):
        resumed = trainer_for(name, tmp_path / "again", **options)
        resumed.train(str(checkpoint))
        assert losses_of(resumed) == losses_of(unbroken)


def test_a_sampler_of_the_users_decides_the_epoch(tmp_path):
    trainer = trainer_for("dataset", tmp_path)
    trainer._get_train_sampler = lambda dataset: torch.utils.data.SubsetRandomSampler([2, 3, 3])
    loader = trainer.get_train_dataloader()
    loader.set_epoch(1)
    assert sorted(batch["input_ids"][0].tolist() for batch in loader) == sorted(loader.dataset[[2, 3, 3]]["input_ids"])


def test_rows_that_are_held_out_stay_out(tmp_path):
    source = ROWS.to_iterable_dataset(4)
    for held_out in (source.skip(10), source.filter(lambda row, index: index >= 10, with_indices=True)):
        for packs in packs_of_epochs(held_out.pack(40), tmp_path, dataloader_num_workers=2):
            assert sorted(sum(packs, ())) == sorted(itertools.chain(*ROWS[10:]["input_ids"]))


def packs_of_epochs(dataset, tmp_path, **arguments):
    model = tiny("llama")
    arguments = TrainingArguments(tmp_path, **ARGUMENTS | {"per_device_train_batch_size": 1} | arguments)
    loader = hp.prepare(Trainer(model, arguments, hp.PackedCollator(model), dataset)).get_train_dataloader()
    epochs = []
    for epoch in range(3):
        loader.set_epoch(epoch)
        epochs.append([tuple(batch["input_ids"][0].tolist()) for batch in loader])
    return epochs


def test_each_epoch_is_packed_afresh(kind, tmp_path):
    epochs = packs_of_epochs(kind(ROWS).pack(40), tmp_path)
    assert len({tuple(sorted(itertools.chain(*packs))) for packs in epochs}) == len(set(map(len, epochs))) == 1
    assert all(len({*first} & {*second}) < len(first) / 2 for first, second in itertools.combinations(epochs, 2))


def test_fresh_packs_keep_bundles_limits_and_a_selection(tmp_path):
    rows = {"input_ids": [[n] * (2 + n % 3) + [n + 40] * 2 for n in range(1, 40)], "cost": [1] * 39}
    rows |= {"seq_lengths": [[2 + n % 3, 2] for n in range(1, 40)], "bundle_sizes": [[2]] * 39}
    packed = Dataset.from_dict(rows).pack(40, limits={"cost": 6}).shuffle(seed=0).select(range(9))
    epochs = packs_of_epochs(packed, tmp_path, dataloader_num_workers=1, dataloader_multiprocessing_context="spawn")
    assert set(epochs[0]) != set(epochs[1]) and sorted(sum(epochs[0], ())) == sorted(sum(epochs[2], ()))
    assert all(len(set(pack)) <= 6 and {n + 40 for n in pack if n < 40} <= set(pack) for pack in epochs[2])


def test_packs_that_keep_an_order_stay_as_they_are(tmp_path):
    assert len({frozenset(packs) for packs in packs_of_epochs(ROWS.pack(40, strategy="sequential"), tmp_path)}) == 1


def test_the_first_epoch_is_in_the_trainers_own_order(tmp_path):
    plain, prepared = (trainer_for("dataset", tmp_path, max_steps=4) for _ in range(2))
    hp.prepare(hp.unprepare(plain).model)
    with trained_examples(plain) as expected, trained_examples(prepared) as steps:
        prepared.train()
        with without_patches():
            plain.train()
    assert steps == expected and "fill" not in plain.state.log_history[0]


def test_the_logs_show_speed_fill_and_shares(tmp_path):
    trainer = trainer_for("mixture", tmp_path, max_steps=3, logging_steps=3)
    with trained_examples(trainer) as steps:
        trainer.train()
    trained, log = [ids for step in steps for ids in step], trainer.state.log_history[0]
    of_a = sum(len(ids) for ids in trained if ids in ROWS[:12]["input_ids"])
    assert log["fill"] == sum(map(len, trained)) / (6 * 40) and log["tokens_per_second"] > 0
    assert log["share/a"] == of_a / sum(map(len, trained)) == pytest.approx(1 - log["share/b"])


EVALUATE = """
    from runs import evaluations
    results = evaluations({folder!r})
"""


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_evaluation_gives_one_result_for_each_example(tmp_path, ranks):
    from runs import evaluations

    for results in [evaluations(tmp_path)] if ranks == 1 else on_ranks(EVALUATE.format(folder=str(tmp_path)), ranks):
        assert len(results) == 10
        for name, result in results.items():
            assert result["error"] < 1e-4 and result["count"] == result["samples"] == 37, name
            assert result["loss"] == pytest.approx(result["expected_loss"], rel=1e-4), name


def test_metrics_get_each_examples_results(tmp_path):
    model, rows, seen = tiny("llama"), examples(11), []

    def metrics(prediction, compute_result):
        seen.append(
            (len(prediction.predictions), len(prediction.losses), len(prediction.inputs["input_ids"]), compute_result)
        )
        return {"count": sum(each[0] for each in seen)} if compute_result else None

    options = {"batch_eval_metrics": True, "include_for_metrics": ["loss", "inputs"], "per_device_eval_batch_size": 1}
    trainer = Trainer(
        model,
        TrainingArguments(tmp_path, **ARGUMENTS | options),
        hp.PackedCollator(model),
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    assert hp.prepare(trainer).evaluate(rows.pack(48))["eval_count"] == 11
    assert all(len(set(each[:3])) == 1 for each in seen) and [each[3] for each in seen].index(True) == len(seen) - 1


OTHER_DATA = """
    from runs import ROWS, trainer_for, trained_examples
    results, trainer = [], trainer_for("stream", {folder!r}, max_steps=2)
    for data in (ROWS.shuffle(seed=rank).pack(40), ROWS.to_iterable_dataset(2).shard(2, rank).pack(40)):
        trainer.train_dataset = data
        try:
            trainer.train()
        except hp.SetupError as error:
            results.append(str(error))
"""


def test_ranks_with_different_data_are_refused(tmp_path):
    for errors in on_ranks(OTHER_DATA.format(folder=str(tmp_path))):
        assert ["given different data" in error for error in errors] == [True, True]


IDLE = """
    from models import ONE_SGD_STEP, examples, one_by_one, tiny, trained_once
    from transformers import Trainer, TrainingArguments

    results, expected = [], one_by_one(tiny("llama"), examples(2), True)[2]
    for data in (examples(2).pack(64), examples(2).to_iterable_dataset().pack(64)):
        model = tiny("llama")
        trainer = Trainer(model, TrainingArguments({folder!r}, **ONE_SGD_STEP), hp.PackedCollator(model), data)
        results.append(float((trained_once(hp.prepare(trainer)) - expected).norm() / expected.norm()))
"""


def test_an_idle_rank_leaves_the_gradients_as_they_are(tmp_path):
    assert np.max(on_ranks(IDLE.format(folder=str(tmp_path)))) < 1e-4
