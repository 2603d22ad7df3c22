"""The paths that a GPU takes: what they compute, how many kernels they call, and how often the host waits."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import on_device
import pytest
from on_device import rows_with

PACK, ONE_PROMPT = rows_with(), rows_with(prompt=40)
BOTH = pytest.mark.parametrize("rows", [PACK, ONE_PROMPT], ids=["pack", "tree"])
FLASH = "flash_attn_varlen_func"


@pytest.fixture(scope="module")
def there():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), on_device.start) as process:
        yield lambda function, *arguments, **options: process.submit(function, *arguments, **options).result()


@pytest.fixture
def one_pass(there):
    return partial(there, on_device.one_pass)


def assert_right_and_quick(found, **calls):
    kernels = {name: count for name, count in found.events.items() if name not in ("waits", "uploads")}
    assert found.error <= 1 and kernels == calls and found.events["waits"] <= 3


def test_the_device_counts_and_refuses(there):
    assert there(on_device.waits_of_plain_torch) == {"waits": 5, "uploads": 1}


@BOTH
@pytest.mark.parametrize("kernel", ["varlen", FLASH])
def test_one_call_in_each_layer_and_as_few_transfers_at_any_depth(one_pass, rows, kernel):
    shallow, deep = (one_pass("llama", rows, layers=n, flash=kernel == FLASH, compare=n == 2) for n in (2, 32))
    assert_right_and_quick(shallow, **{kernel: 2})
    assert deep.events == dict(shallow.events) | {kernel: 32} and deep.events["waits"] + deep.events["uploads"] <= 4
    assert deep.tokens == sum(len(row["input_ids"]) for row in PACK) + 40 * (rows is ONE_PROMPT)


@BOTH
@pytest.mark.parametrize("kernel", ["varlen", FLASH])
def test_windows_and_grouped_heads(one_pass, rows, kernel):
    assert_right_and_quick(one_pass("gemma3_text", rows, flash=kernel == FLASH, num_key_value_heads=1), **{kernel: 2})


@pytest.mark.parametrize("name", ["modernbert", "bert", "gpt2", "opt", "deepseek_v3"])
def test_other_families(one_pass, name):
    assert_right_and_quick(one_pass(name, rows_with(count=6, longest=200)), varlen=2)


@pytest.mark.parametrize("kernel", ["varlen", FLASH])
def test_a_padded_batch_with_only_a_loss(one_pass, kernel):
    found = one_pass("llama", ONE_PROMPT, padded=True, loss_only=True, flash=kernel == FLASH)
    assert_right_and_quick(found, **{kernel: 2})
    assert found.events["waits"] == 1 and found.tokens < 400


@pytest.mark.parametrize("checkpoint", [None, "selective"])
def test_weights_in_float32_under_autocast(one_pass, checkpoint):
    found, calls = one_pass("qwen3_5_text", ONE_PROMPT, half="autocast", checkpoint=checkpoint), 1 + bool(checkpoint)
    assert_right_and_quick(found, varlen=calls, causal_conv1d_fn=calls, chunk_gated_delta_rule=calls)


@pytest.mark.parametrize("loss_only", [False, True])
def test_loss_weights_wait_once_more(one_pass, loss_only):
    found = one_pass("llama", ONE_PROMPT, weight=0.5, loss_only=loss_only)
    assert_right_and_quick(found, varlen=2)
    assert found.events["waits"] == 2


@pytest.mark.parametrize("checkpoint", ["plain", "reentrant", "selective", "keeping products"])
def test_the_trials_do_not_disturb_a_checkpointed_layer(one_pass, checkpoint):
    found = one_pass("qwen3_5_text", ONE_PROMPT, checkpoint=checkpoint)
    assert_right_and_quick(found, varlen=2, causal_conv1d_fn=2, chunk_gated_delta_rule=2)


@pytest.mark.parametrize(("fault", "rows", "calls"), [("leaks above 128", PACK, 2), ("top left", ONE_PROMPT, 4)])
def test_a_kernel_that_is_wrong_is_not_used(one_pass, fault, rows, calls):
    found = one_pass("llama", rows, faults=[fault])
    assert_right_and_quick(found, sdpa=calls)
    assert len(found.warnings) == 1


@BOTH
@pytest.mark.parametrize(("name", "half"), [("gemma3_text", False), ("gemma2", True), ("modernbert", False)])
def test_without_a_kernel(one_pass, rows, name, half):
    found = one_pass(name, rows, half=half)
    assert found.error <= 1 and found.events["sdpa"] <= 4 and found.events["waits"] <= 3
    assert not found.events["waits in layers"]


def test_without_a_kernel_the_calls_are_few_and_their_shapes_repeat(there, one_pass):
    passes = there(on_device.shapes_of_passes, 20)
    assert max(map(len, passes)) == 2 and len({shape for shapes in passes for shape in shapes}) <= 6
    uneven = one_pass("llama", rows_with(count=24, longest=900), half=False, layers=1)
    assert uneven.error <= 1 and 1 < len(uneven.shapes) <= 4


def test_no_row_is_rounded_past_the_models_limit(one_pass):
    found = one_pass("gpt2", rows_with(prompt=230, count=1), half=False)
    assert found.error <= 1 and found.shapes[0][2] == 250


@pytest.mark.parametrize(("name", "waits"), [("bloom", 1), ("deberta-v2", 5), ("t5", 10)])
def test_models_that_run_on_padded_rows(one_pass, name, waits):
    """DeBERTa and T5 themselves wait in each group's call."""
    found = one_pass(name, rows_with(is_pair=name == "t5"), half=False)
    assert found.error <= 1 and found.events["waits"] <= waits and not found.events["waits in layers"]


@BOTH
def test_recurrent_kernels_are_given_the_boundaries(one_pass, rows):
    assert_right_and_quick(one_pass("qwen3_5_text", rows), varlen=1, causal_conv1d_fn=1, chunk_gated_delta_rule=1)
    assert_right_and_quick(one_pass("lfm2", rows), varlen=1, causal_conv1d_fn=1)


@pytest.mark.parametrize("fault", ["convolution leaks", "state leaks a little"])
def test_recurrent_kernels_that_ignore_them_get_padded_rows(one_pass, fault):
    found = one_pass("qwen3_5_text", PACK, faults=[fault])
    assert_right_and_quick(found, varlen=1, causal_conv1d_fn=4, chunk_gated_delta_rule=4)


def test_a_layer_with_only_some_of_its_kernels_gets_padded_rows(one_pass):
    assert_right_and_quick(one_pass("mamba2", PACK), causal_conv1d_fn=8)


def test_the_hosts_copy_is_used_until_the_tensor_is_edited(there):
    assert there(on_device.reads_of_an_upload) == [(0, [0, 1, 2]), (1, [7, 1, 2])]


def test_verify_passes_in_bfloat16_on_one_system_prompt(there):
    assert there(on_device.verified, "llama", ONE_PROMPT) == 32


@pytest.mark.parametrize(
    ("case", "waits"), [("padded", {0}), ("sft", {0}), ("packs", {0, 1}), ("dpo", {1}), ("grpo", {1})]
)
def test_a_divided_step_is_planned_from_its_own_arrays(there, tmp_path, case, waits):
    """A batch that the trainer keeps is read once, as are the tensors that DPO and GRPO make of a pass."""
    differences, found = there(on_device.trained, str(tmp_path), case)
    assert not differences and set(found) == waits
