"""The commands of docs/recipes.md, as they are written there, on tiny models."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import SMOL, loses_data, on_ranks
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

ROOT = Path(__file__).parents[1]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_TEXT = {**TINY, "num_key_value_heads": 2, "head_dim": 8}


def commands(script):
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8").replace("\\\n", " ")
    return [shlex.split(line) for line in re.findall(rf"^(?:python|torchrun).* (examples/{script}.py .*)", page, re.M)]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    for folder in ("examples", "scripts"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, smol):
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOL, **TINY_TEXT)).save_pretrained(folder)
    smol.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(monkeypatch):
    def run(command, model):
        monkeypatch.setattr(sys, "argv", [*command, "--model", model, "--logging_steps", "1"])
        names = runpy.run_path(command[0])
        losses = {log["step"]: log["loss"] for log in names["trainer"].state.log_history if "loss" in log}
        assert len(losses) == names["arguments"].max_steps and all(loss > 0 for loss in losses.values())
        assert list(Path(names["arguments"].output_dir).glob("*.safetensors"))
        assert Path(names["arguments"].output_dir, "tokenizer.json").exists()
        return names, losses

    return run


@loses_data
def test_lora(run, tiny):
    names, _ = run(commands("lora")[0], tiny)
    assert all(weight.any() for name, weight in names["model"].named_parameters() if "lora_B" in name)


def test_dpo(run, tiny):
    _, losses = run(commands("dpo")[0], tiny)
    assert losses[1] == pytest.approx(0.6931, abs=1e-3)


def test_agent_runs(run, tiny):
    names, _ = run(commands("agent_runs")[0], tiny)
    report = names["hp"].report(names["packs"])
    assert report.examples == 9 and report.computed_tokens < report.tokens / 2


@loses_data
def test_a_mixture_resumes(run, tiny):
    (whole, losses), (_, resumed) = (run(command, tiny) for command in commands("mixture"))
    assert resumed == losses and "share/documents" in whole["trainer"].state.log_history[3]


def test_images(run, tmp_path):
    config = AutoConfig.from_pretrained(SMOLVLM)
    config.text_config.update(TINY_TEXT)
    config.vision_config.update(TINY)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "vlm")
    AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False).save_pretrained(tmp_path / "vlm")
    names, _ = run(commands("images")[0], str(tmp_path / "vlm"))
    assert names["hp"].report(names["packs"]).examples == 2


def test_two_ranks(tiny, tmp_path):
    program = f"""
    import runpy
    os.chdir({str(tmp_path)!r})
    sys.argv = {[*commands("two_ranks")[0], "--model", tiny]}
    trainer = runpy.run_path(sys.argv[0])["trainer"]
    results = [trainer.args.world_size, trainer.state.global_step, trainer.model.lm_head.weight.sum().item()]
    """
    first, second = on_ranks(program)
    assert first == second and first[:2] == [2, 2]


@loses_data
def test_the_loops_end_with_the_same_weights_on_any_ranks_and_after_a_resume(tiny, tmp_path, monkeypatch):
    runs = {name: commands(f"{name}_loop") for name in ("plain", "accelerate", "lightning")}
    on_two = [[*whole, "--output_dir", whole[whole.index("--output_dir") + 1]] for whole, _ in runs.values()]
    for name, (_, resumed) in runs.items():
        on_two.append([*resumed, *["--devices", "2"] * (name == "lightning"), "--output_dir", f"{name} on two"])
    program = f"""
    import runpy
    os.chdir({str(tmp_path)!r})
    for command in {on_two}:
        sys.argv = [*command, "--model", {tiny!r}]
        names = runpy.run_path(command[0])
        torch.distributed.barrier()
    results = [len(step) for step in names["loader"]]
    print()
    """
    assert max(on_ranks(program)[0]) > 1
    for name, (_, resumed) in runs.items():
        monkeypatch.setattr(sys, "argv", [*resumed, "--model", tiny, "--output_dir", f"{name} on one"])
        runpy.run_path(resumed[0])

    def weights(folder):
        return torch.cat([weight.flatten() for weight in load_file(Path(folder, "model.safetensors")).values()])

    moved = (weights("plain") - weights(tiny)).norm()
    for name, whole in zip(runs, on_two, strict=False):
        assert torch.equal(weights(f"{name} on two"), weights(whole[-1])), name
        assert (weights(f"{name} on one") - weights("plain")).norm() < 1e-3 * moved, name
        assert (weights(whole[-1]) - weights("plain")).norm() < 1e-3 * moved, name
