import random

import pytest
import torch
from helpers import on_ranks, word_tokenizer
from models import ONE_SGD_STEP, examples, gradients, packed_step, tiny, trained_once
from transformers import Trainer, TrainingArguments

import hf_packing as hp


def with_weights(rows):
    rng = random.Random(0)
    return rows.add_column("loss_weights", [rng.choices([0, 0.25, 1, 3], k=len(ids)) for ids in rows["input_ids"]])


def by_hand(model, rows, weighting="token", shifted=True):
    """The loss and the gradients, from each example's logits alone."""
    sums, counts = [], []
    for row in rows:
        labels = torch.tensor(row["labels"])
        logits = model(input_ids=torch.tensor([row["input_ids"]]), labels=labels[None]).logits[0]
        weights = torch.tensor(row.get("loss_weights", [1.0] * len(labels)))
        if shifted:
            logits, labels, weights = logits[:-1], labels[1:], weights[1:]
        sums.append((weights * torch.nn.functional.cross_entropy(logits, labels, reduction="none")).sum())
        counts.append((labels != -100).sum())
    sums, counts = torch.stack(sums), torch.stack(counts)
    loss = sums.sum() / counts.sum() if weighting == "token" else (sums / counts).mean()
    loss.backward()
    return loss.item(), gradients(model)


@pytest.mark.parametrize("name", ["llama", "gemma2", "mamba2", "bloom", "bert"])
@pytest.mark.parametrize("weighting", ["token", "example"])
@pytest.mark.parametrize("extra", [{}, {"loss_only": True}])
def test_the_loss_is_the_weighted_sum_over_the_trained_tokens(name, weighting, extra):
    model, rows = tiny(name), with_weights(examples(labels="masked"))
    expected = by_hand(model, rows, weighting, shifted=name != "bert")
    batch = hp.PackedCollator(model, weighting=weighting)(list(rows.pack(40)))
    torch.testing.assert_close(packed_step(model, batch | extra), expected, atol=1e-4, rtol=1e-4)


def test_each_pair_of_an_encoder_decoder_weighs_the_same():
    model, rows = tiny("t5"), examples(labels="target")
    expected = by_hand(model, rows, "example", shifted=False)
    batch = hp.PackedCollator(model, weighting="example")(list(rows.pack(40, max_target_length=40)))
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)


def test_examples_of_one_and_three_trained_tokens():
    batch = hp.PackedCollator(tiny("llama"), weighting="example")([{"input_ids": [5] * 6, "seq_lengths": [2, 4]}])
    assert (batch["loss_weights"][batch["labels"] != -100] * 1.5).tolist() == pytest.approx([3, 1, 1, 1])


def test_padded_batches_take_weights_too():
    model, rows = tiny("llama"), with_weights(examples())
    expected, batch = by_hand(model, rows), hp.PaddingCollator(word_tokenizer("ab"))(list(rows))
    with pytest.raises(hp.IsolationError, match="lose their weights"):
        model(**batch)
    torch.testing.assert_close(packed_step(hp.prepare(model), batch), expected, atol=1e-4, rtol=1e-4)


def test_weights_of_one_change_nothing():
    model, rows = tiny("llama"), examples()
    ones = rows.add_column("loss_weights", [[1.0] * len(ids) for ids in rows["input_ids"]])
    for collate in (hp.PackedCollator(model.config), hp.PaddingCollator(word_tokenizer("ab"))):
        assert collate(list(ones)).keys() == collate(list(rows)).keys() and model(**collate(list(ones))).loss > 0


@pytest.mark.parametrize("weighting", ["token", "example"])
@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("kind_of_trainer", ["plain", "prepared", "sft"])
def test_under_gradient_accumulation(tmp_path, weighting, accumulation, kind_of_trainer):
    from trl import SFTConfig, SFTTrainer

    model, rows = tiny("llama"), with_weights(examples(10))
    expected = by_hand(model, rows, weighting)[1]
    packed, collator = rows.pack(48, multiple_of=4), hp.PackedCollator(model, weighting=weighting)
    sizes = {"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation}
    if kind_of_trainer == "sft":
        arguments = SFTConfig(tmp_path, **ONE_SGD_STEP, **sizes, max_length=None)
        trainer = SFTTrainer(model, arguments, collator, packed, processing_class=word_tokenizer("ab"))
    else:
        trainer = Trainer(model, TrainingArguments(tmp_path, **ONE_SGD_STEP, **sizes), collator, packed)
    found = trained_once(trainer if kind_of_trainer == "plain" else hp.prepare(trainer))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


TWO_RANKS = """
    import tempfile
    from transformers import Trainer, TrainingArguments
    from models import ONE_SGD_STEP, examples, tiny, trained_once
    from training.test_loss_weights import by_hand, with_weights

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    results, rows = [], with_weights(examples(10))
    for weighting in ("token", "example"):
        model = tiny("llama")
        expected = by_hand(model, rows, weighting)[1]
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
        arguments = TrainingArguments(tempfile.mkdtemp(), **ONE_SGD_STEP, **sizes)
        trainer = Trainer(model, arguments, hp.PackedCollator(model, weighting=weighting), rows.pack(48, multiple_of=4))
        results.append([arguments.world_size, (trained_once(hp.prepare(trainer)) - expected).abs().max().item()])
"""


def test_on_two_ranks():
    for results in on_ranks(TWO_RANKS):
        assert [ranks for ranks, _ in results] == [2, 2] and all(error < 1e-4 for _, error in results), results


def test_weights_are_never_lost_unnoticed(tmp_path):
    from trl import SFTConfig, SFTTrainer

    packed, model = with_weights(examples()).pack(48), tiny("llama")
    collator = hp.PackedCollator(model)
    with pytest.raises(hp.IsolationError, match="lose their weights"):
        tiny("llama")(**collator(list(packed)))
    smoothing = TrainingArguments(tmp_path, **ONE_SGD_STEP, label_smoothing_factor=0.1)
    with pytest.raises(hp.SetupError, match="Label smoothing"):
        Trainer(model, smoothing, collator, packed).train()

    arguments = SFTConfig(tmp_path, **ONE_SGD_STEP, loss_type="dft")
    with pytest.raises(hp.SetupError, match="TRL's other losses"):
        SFTTrainer(model, arguments, train_dataset=packed, processing_class=word_tokenizer("ab")).train()

    def drops_them(rows):
        return collator([{name: row[name] for name in row if name != "loss_weights"} for row in rows])

    with pytest.raises(hp.SetupError, match="would lose the dataset's loss_weights"):
        Trainer(model, TrainingArguments(tmp_path, **ONE_SGD_STEP), drops_them, packed).train()


def test_small_weights_survive_half_precision():
    rows = examples().map(lambda row: {"loss_weights": [1e-4] * len(row["input_ids"])})
    model = tiny("llama").bfloat16()
    collate = hp.PackedCollator(model)
    whole, small = (packed_step(model, collate(list(data)))[1].float() for data in (examples(), rows))
    assert (small * 1e4 - whole).norm() < 0.05 * whole.norm()


def test_a_loop_of_ones_own_counts_examples():
    model, rows = tiny("llama"), examples()
    expected, collate = by_hand(model, rows, "example")[1], hp.PackedCollator(model, weighting="example")
    for pack in rows.pack(24):
        model(**collate([pack]), num_items_in_batch=len(rows)).loss.backward()
    torch.testing.assert_close(gradients(model), expected, atol=1e-4, rtol=1e-4)


def test_a_classifier_refuses_weights_for_tokens():
    collate = hp.PackedCollator(tiny("bert", head="SequenceClassification"))
    with pytest.raises(hp.DataError, match="one loss for each example"):
        collate([{"input_ids": [5, 6], "label": 1, "loss_weights": [1, 0.5]}])
