"""A run that is killed on two ranks goes on with three, and with one."""

import itertools
import json
import shutil
import signal

import pytest
from helpers import on_ranks
from models import tiny
from resuming import DATASETS, SAVED, STREAMS, TOKENIZER, on_own_disk, pairs, rows, train, trainer_for
from runs import ARGUMENTS
from trl import GRPOConfig, GRPOTrainer

import hf_packing as hp

pytestmark = pytest.mark.filterwarnings("ignore:.*reached max_passes")
CALL = """
    import resuming
    results = resuming.{function}({folder!r}, rank)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    on_ranks(CALL.format(function="unbroken_and_killed", folder=str(folder)), dies_of=signal.SIGKILL)
    return folder


@pytest.fixture(scope="module")
def unbroken(folder):
    return [json.loads((folder / f"unbroken_{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def on_one(folder):
    return train(trainer_for("dpo", folder / "one", 1))


@pytest.fixture(scope="module")
def on_three(folder, on_one):
    return on_ranks(CALL.format(function="resumed_on_three", folder=str(folder)), ranks=3)


def steps_of(ranks, name):
    return [list(itertools.chain(*step)) for step in zip(*(each[name]["steps"] for each in ranks), strict=True)]


def assert_same_run(found, expected):
    losses = [[log["loss"] for log in run["logs"]] for run in (found, expected)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-5)
    assert found["weights"] == pytest.approx(expected["weights"], abs=2e-5)


def saved(folder, name, run="killed", step=SAVED):
    return folder / run / name / f"checkpoint-{step}"


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_gives_the_unbroken_run(folder, unbroken, on_three, tmp_path, name):
    assert_same_run(on_three[0][name], unbroken[0][name])
    for checkpoint in (saved(folder, name), saved(folder, name, "three", SAVED + 1)):
        assert_same_run(train(trainer_for(name, tmp_path, 1), checkpoint), unbroken[0][name])


def test_ranks_that_have_different_numbers_of_pairs_can_gather_their_metrics(on_one, on_three):
    assert_same_run(on_three[0]["from one"], on_one)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_loses_and_repeats_nothing(folder, unbroken, on_three, tmp_path, name):
    before, on_one = steps_of(unbroken, name)[:SAVED], trainer_for(name, tmp_path, 1)
    twice = trainer_for(name, tmp_path, 1, dataloader_num_workers=2, per_device_train_batch_size=4)
    runs = [
        (on_three[0][name], steps_of(on_three, name)),
        (run := train(on_one, saved(folder, name)), run["steps"]),
        (run := train(twice, saved(folder, name, "three", SAVED + 1)), steps_of(on_three, name)[:1] + run["steps"]),
    ]
    lengths = [len(ids) for ids in rows(120)["input_ids"]]
    for run, after in runs:
        found = list(itertools.chain(*before, *after))
        assert len(list(itertools.chain(*before, after[0]))) < 120 < len(found)  # it moved twice within one pass
        if name != "uploaded":  # whose steps run on from one pass into the next
            assert sorted(found[:120]) == list(range(120))
        counts = [found.count(number) for number in range(120)]
        assert min(counts) >= max(1, max(counts) - 1)
        if "mixture" in name:
            share = sum(lengths[number] for number in found if number < 40) / sum(lengths[number] for number in found)
            assert run["logs"][-1]["share/a"] == pytest.approx(share)


def test_every_rank_encodes_its_share_of_a_mixture(unbroken, on_three):
    for ranks in (unbroken, on_three):
        counts = [each["mixture"]["encoded"] for each in ranks]
        assert min(counts) > 0.9 * sum(counts) / len(counts) > 30


@pytest.mark.parametrize("name", ["rows", "dpo"])
def test_a_checkpoint_without_a_state_of_the_data_shows_its_shape(folder, unbroken, tmp_path, name):
    checkpoint = on_own_disk(saved(folder, name), 0, [])
    assert_same_run(train(trainer_for(name, tmp_path, 1), checkpoint), unbroken[0][name])
    with pytest.raises(hp.SetupError, match=r"6 \(2 ranks x batch size 1 x accumulation 3\), and now 4"):
        train(trainer_for(name, tmp_path, 1, per_device_train_batch_size=4, gradient_accumulation_steps=1), checkpoint)


@pytest.mark.parametrize("name", ["packs", "rows", "dpo"])
def test_other_rows_in_a_step_are_refused_with_numbers_that_would_do(folder, tmp_path, name):
    with pytest.raises(hp.SetupError, match="per_device_train_batch_size=1 and gradient_accumulation_steps=6"):
        train(trainer_for(name, tmp_path, 1, gradient_accumulation_steps=5), saved(folder, name))


def test_a_missing_place_is_named_and_a_dataset_needs_none(folder, unbroken, tmp_path):
    with pytest.raises(hp.DataError, match=r"hf_packing_data_1.json is missing.*share no disk"):
        train(trainer_for("stream", tmp_path, 1), on_own_disk(saved(folder, "stream"), 0, [0]))
    checkpoint = on_own_disk(saved(folder, "buckets"), 0, [0])
    assert_same_run(train(trainer_for("buckets", tmp_path, 1), checkpoint), unbroken[0]["buckets"])


def test_the_file_of_a_rank_that_has_left_is_passed_over(folder, on_three, tmp_path):
    checkpoint = shutil.copytree(saved(folder, "stream"), tmp_path / "written twice")
    expected = train(trainer_for("stream", tmp_path, 1), checkpoint)["steps"]
    stale = saved(folder, "stream", "three", SAVED + 1)
    shutil.copy(stale / "hf_packing_data_2.json", checkpoint)
    assert train(trainer_for("stream", tmp_path, 1), checkpoint)["steps"] == expected
    shutil.copy(stale / "hf_packing_data_1.json", checkpoint)
    with pytest.raises(hp.DataError, match="files of two runs"):
        train(trainer_for("stream", tmp_path, 1), checkpoint)


@pytest.mark.parametrize("shape", [(1, 12), (2, 6), (3, 4), (6, 2)])
@pytest.mark.parametrize("count", [13, 22])
def test_a_short_last_batch_keeps_its_weight(tmp_path, shape, count):
    """A classifier's trainer averages the batches, so the rows of a short one weigh more."""

    def trainer(size, accumulation):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        made = trainer_for("rows", tmp_path, 1, max_steps=4, save_steps=1, **sizes)
        made.train_dataset = made.train_dataset.from_dict(
            {name: [[30 + n, 40, 41 + n] for n in range(count)] for name in ("input_ids", "labels")}
        )
        made.model_accepts_loss_kwargs = False
        return made

    expected = train(trainer(4, 3))
    assert_same_run(train(trainer(*shape), tmp_path / "checkpoint-1"), expected)


def test_grpo_goes_on_with_the_prompts_of_a_later_epoch(tmp_path):
    def prompts_of(size, accumulation, checkpoint=None):
        def reward(prompts, completions, **more):
            seen.append(sorted(prompts))
            return [float(len(text)) for text in completions]

        seen, sizes = [], {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        steps = {"max_steps": 7, "save_steps": 1, "num_generations": 2, "max_completion_length": 2}
        config = GRPOConfig(str(tmp_path / str(size)), **ARGUMENTS | sizes | steps)
        data = {"train_dataset": pairs().select_columns("prompt"), "processing_class": TOKENIZER}
        trainer = hp.prepare(GRPOTrainer(tiny("llama", vocab_size=29), reward, config, **data))
        trainer.train(checkpoint and str(tmp_path / f"4/checkpoint-{checkpoint}"))
        return seen

    expected = prompts_of(4, 2)
    assert prompts_of(2, 4, checkpoint=3) == expected[3:] and prompts_of(8, 1, checkpoint=4) == expected[4:]
