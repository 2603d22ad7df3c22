"""Packs, states and checkpoints of whole pipelines, as an earlier release stored them."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from datasets import load_from_disk
from helpers import examples_of
from runs import trained_examples, trainer_for
from vision import model_for, processor_for

import hf_packing as hp

STORED = Path(__file__).parent / "v1_pipelines"
WRITER = runpy.run_path(str(STORED / "write.py"))


@pytest.mark.parametrize(("folder", "name"), [*((name, name) for name in WRITER["PACKS"]), ("parquet", "chats")])
def test_packs_open(monkeypatch, tmp_path, folder, name):
    monkeypatch.chdir(STORED)
    copied = shutil.copytree(STORED / folder, tmp_path / folder)  # `unpack` writes a cache beside it
    stored, today = hp.load_packed(copied, split="train"), WRITER["PACKS"][name]()
    for column in ("input_ids", "labels"):
        assert sorted(examples_of(stored, column)) == sorted(examples_of(today, column))
    assert hp.report(stored).examples == len(hp.unpack(stored)) == hp.report(today).examples
    hp.check_tokenizer(stored, processor_for("llava") if name == "images" else WRITER["TOKENIZER"])


def test_a_manifest_knows_its_template():
    hp.check_tokenizer(STORED / "parquet", WRITER["chats"]())


def test_images_that_were_stored_as_paths_reach_the_model(monkeypatch):
    monkeypatch.chdir(STORED)
    stored, collator = load_from_disk(STORED / "images"), hp.PackedCollator(model_for("llava"), processor_for("llava"))
    assert stored.data["encoded_images"][0][0][0].as_py() == {"bytes": None, "path": "0.png"}
    assert collator(list(stored))["pixel_values"].equal(collator(list(WRITER["PACKS"]["images"]()))["pixel_values"])


@pytest.mark.parametrize("name", WRITER["RESUMABLE"])
def test_a_state_resumes_and_so_does_the_next(name):
    stored, make = json.loads((STORED / f"{name}.json").read_text()), WRITER["RESUMABLE"][name]
    resumed, again = make(), make()
    resumed.load_state_dict(stored["state"])
    items = iter(resumed)
    head = [next(items) for _ in range(4)]
    again.load_state_dict(json.loads(json.dumps(resumed.state_dict())))
    assert WRITER["tokens_of"]([*head, *items]) == WRITER["tokens_of"]([*head, *again]) == stored["rest"]


@pytest.mark.parametrize("name", WRITER["TRAINERS"])
def test_a_trainer_resumes(tmp_path, name):
    trainer_for(name, tmp_path, max_steps=4).train()  # for the weights, which are not kept
    shutil.copy(STORED / f"trainer_{name}.json", tmp_path / "checkpoint-4/hf_packing_data_0.json")
    resumed = trainer_for(name, tmp_path, max_steps=8)
    with trained_examples(resumed) as steps:
        resumed.train(True)
    assert steps == json.loads((STORED / f"trainer_{name}_rest.json").read_text())


@pytest.mark.parametrize("name", WRITER["TRAINERS"])
def test_a_checkpoint_of_two_ranks_with_workers_resumes_on_one(tmp_path, name):
    stored = STORED.with_name("v1_ranks") / name
    trainer_for(name, tmp_path, max_steps=2, save_steps=2).train()
    shutil.copytree(stored, tmp_path / "checkpoint-2", dirs_exist_ok=True)
    rest = [batch for rank in json.loads((stored / "rest.json").read_text()) for batch in rank if batch]
    resumed = trainer_for(name, tmp_path, max_steps=2 + -(-len(rest) // 4), gradient_accumulation_steps=4)
    with trained_examples(resumed) as steps:
        resumed.train(True)
    assert sorted(steps) == sorted(rest)
