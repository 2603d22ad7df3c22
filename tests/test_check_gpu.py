"""That `scripts/check_gpu` can fail, and says why. `.ci/run` runs the whole of it."""

import os
import re
import socket
import subprocess
import sys
import textwrap
import time
import venv
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from gpu_check import report, results, sizes, synthetic
from gpu_check.worker import Outcome, Status, Worker

SCRIPT = Path(__file__).parents[1] / "scripts" / "check_gpu"


def check_gpu(folder, *options, script=SCRIPT, python=sys.executable):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command, environment["CUDA_VISIBLE_DEVICES"] = [python, script, *options], ""
    return subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True, timeout=280)


def with_faults(folder, faults):
    """The script, in whose worker `faults` has run first."""
    setup = f"import runpy\nrunpy.run_path({str(SCRIPT)!r})\nfrom gpu_check.main import main\n"
    start = "if __name__ == '__main__':\n    raise SystemExit(main())\n"
    (script := folder / "faulty.py").write_text(setup + start + textwrap.dedent(faults))
    return script


def rows_of(output):
    """The cells from the result on, by the three that name the row."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")]
    return {" ".join(row[:3]): row[3:] for row in rows}


def test_faults_fail_their_own_rows_and_the_run(tmp_path):
    faults = """
    import os, torch
    from gpu_check import results, speed

    def leaking(kind, attention, make=results._model):
        def with_the_token_before(module, ids, states):
            return states + torch.nn.functional.pad(states, (0, 0, 1, -1))

        model = make(kind, attention)
        model.get_input_embeddings().register_forward_hook(with_the_token_before)
        return model

    def compare(attention, kind, layout, checkpointing, compare=results.compare):
        if layout == "padded":
            os._exit(9)
        if layout == "tree":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if checkpointing:
            raise RuntimeError(f"no kernel in {__file__}")
        warn = "import warnings; warnings.warn('variable-length attention is not usable here', stacklevel=2)"
        exec(warn, {"__name__": "hf_packing.kernels"})
        exec("import warnings; warnings.warn('of generated code')", {})
        return compare(attention, kind, layout, checkpointing)

    def trainer(attention, name, way, *more, make=speed._trainer):
        made = make(attention, name, way, *more)
        made.beta *= 1.5 if (name, way) == ("DPO", "prepared") else 1
        return made

    def why_unusable(attention, why=results.why_unusable):
        return why("broken" if attention == "sdpa" else attention)

    results._model, results.compare, results.why_unusable, speed._trainer = leaking, compare, why_unusable, trainer
    """
    options = ("--device", "cpu", "--trainers", "DPO", "GRPO")
    run = check_gpu(tmp_path, *options, script=with_faults(tmp_path, faults))
    assert run.returncode == 1, run.stderr
    rows = rows_of(run.stdout)
    assert {name: row[0] for name, row in rows.items() if name.startswith("eager")} == {
        "eager decoder packs": "WRONG (note 1)",
        "eager decoder packs, checkpointed": "CRASHED (note 2)",
        "eager decoder tree, checkpointed": "out of memory",
        "eager decoder padded": "CRASHED (note 3)",
        "eager DPO padded": "done",
        "eager DPO padding-free": "TRL has none",
        "eager DPO prepared": "WRONG (note 4)",
        "eager GRPO padded": "done",
        "eager GRPO padding-free": "TRL has none",
        "eager GRPO prepared": "right (note 4)",
    }
    *notes, summary = re.findall(r"Note \d: (.*)", run.stdout)
    assert summary.startswith("hf_packing: each step is divided")
    assert notes == [
        "variable-length attention is not usable here",
        "RuntimeError: no kernel in .../faulty.py",
        "the process ended with exit code 9",
    ]
    assert "Skipped sdpa: it fails here without hf_packing: ValueError" in run.stdout and "**FAILED**" in run.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["faulty.py"]


def wider_window(model):
    model.config.sliding_window += 1


def wrong_backward(model):
    model.model.layers[1].self_attn.v_proj.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 0,))


@pytest.mark.parametrize(
    ("fault", "beyond"),
    [(lambda model: None, []), (wider_window, ["logits", "gradients"]), (wrong_backward, ["gradients"])],
)
def test_small_faults_in_a_tree_stand_out_from_the_rounding(monkeypatch, fault, beyond):
    def faulty(kind, attention, make=results._model):
        model = make(kind, attention)
        if attention == "sdpa":
            fault(model)
        return model

    monkeypatch.setattr(results, "_model", faulty)
    found = results.compare("sdpa", "decoder", "tree", False)
    assert [name for name, error in found["errors"].items() if error > found["limits"][name]] == beyond
    assert found["is_right"] == (not beyond)
    assert found["tokens"][0] < 0.6 * found["tokens"][1] and found["calls"]


def sleeping(pipe):
    """In place of the worker's loop, whose imports take long. Each call sleeps for as many seconds as it is given."""
    while True:
        time.sleep(sum(pipe.recv()[1]))
        pipe.send((Outcome(Status.DONE, os.getpid()), True))


def test_a_row_that_hangs_is_ended_and_none_runs_past_the_deadline(monkeypatch):
    monkeypatch.setattr("gpu_check.worker._serve", sleeping)
    with closing(Worker()) as worker:
        first, hung, next_one = (worker.run("", n, seconds=2, deadline=time.monotonic() + 100) for n in (0, 200, 0))
        start = time.monotonic()
        late = [worker.run("", 200, seconds=100, deadline=start + 0.5) for _ in range(50)]
    assert {outcome.status for outcome in [hung, *late]} == {Status.NO_TIME} and time.monotonic() - start < 10
    assert next_one.status == Status.DONE and not psutil.pid_exists(first.value)


def test_what_is_missing_is_named(tmp_path):
    venv.create(tmp_path / "empty")
    run = check_gpu(tmp_path, python=tmp_path / "empty" / "bin" / "python")
    assert run.returncode == 2 and "has no torch, transformers, datasets, accelerate, trl" in run.stderr
    run = check_gpu(tmp_path)
    assert run.returncode == 2 and f"torch {torch.__version__} finds no GPU" in run.stderr and not run.stdout


def timed(seconds, gradient=1.0):
    return Outcome(Status.DONE, {"seconds": seconds, "megabytes": 1.0, "gradients": [gradient, 2.0]})


def test_a_missed_target_is_shown_and_does_not_fail(capsys):
    machine = dict.fromkeys(("device", "versions", "kernels", "precision", "data"), "")
    table = report.Report(machine | {"has_card": True, "workload": sizes.workload_for(80, 600)})
    assert not table.has_passed
    table.add_speeds("sdpa", "SFT", {"padded": timed(4), "padding-free": timed(2), "prepared": timed(2.2)})
    table.add_speeds("sdpa", "DPO", {"padded": timed(4), "prepared": timed(1)})
    table.add_speeds("sdpa", "GRPO", {"padded": Outcome(Status.NO_MEMORY), "prepared": timed(1)})
    table.show(1)
    rows = rows_of(capsys.readouterr().out)
    assert rows["sdpa SFT prepared"][-2:] == ["0.55 of padded, 1.10 of padding-free", "1.00 of padding-free: missed"]
    assert rows["sdpa DPO prepared"][-2:] == ["0.25 of padded", "0.50 of padded: met"]
    assert rows["sdpa GRPO prepared"] == ["done", "1.000", "1", "", "", ""] and table.has_passed
    table.add_speeds("eager", "DPO", {"padded": timed(4), "prepared": timed(1, float("nan"))})
    assert not table.has_passed


def test_messages_name_no_folder_and_no_host():
    message = f"on {socket.gethostname()}, '/home/ann/env/lib/a.so' and C:\\Users\\ann\\b.dll\n need q/k/v, see https://a.b/c/d"
    assert report.for_pasting(message) == "on HOST, '.../a.so' and .../b.dll need q/k/v, see https://a.b/c/d"


def test_a_slow_card_gets_a_small_model_whatever_its_memory():
    widths = [sizes.workload_for(*card).hidden_size for card in [(78, 600), (78, 230), (15, 600), (47, 20), (7, 60)]]
    assert widths == [4096, 3072, 2048, 1536, 1536]


def test_the_docs_give_the_lengths_of_the_data():
    page = " ".join((SCRIPT.parents[1] / "docs" / "gpu.md").read_text().split())
    assert synthetic.described(sizes.workload_for(0, 0)) in page
