"""`StepLoader` in one process. Each gradient is compared with that of the examples run one by one."""

import itertools
import pickle
import random

import pytest
import torch
import transformers
import vision
from datasets import Dataset
from helpers import examples_of, loses_data, numbered, random_lengths, run_python, through_json, word_tokenizer
from models import examples, gradients, one_by_one, tiny
from peft import LoraConfig, get_peft_model

import hf_packing as hp

TOKENIZER = word_tokenizer(["<pad>", "<mask>", *map(str, range(95))], pad_token="<pad>", mask_token="<mask>")


def trained(model, step, **options):
    losses = []
    for batch in step:
        losses.append(model(**batch, **options).loss)
        losses[-1].backward()
    return sum(losses).item(), gradients(model)


def assert_trains(model, loader, loss, gradient, passes=2):
    (step,) = loader
    assert len(step) >= passes
    found = trained(model, step)
    assert found[0] == pytest.approx(loss, rel=1e-4)
    torch.testing.assert_close(found[1], gradient, atol=2e-5, rtol=1e-3)


def ids_in(step):
    """The examples of batches from `PackedCollator`."""
    rows = [pair for batch in step for pair in zip(batch["input_ids"], batch["segment_ids"], strict=True)]
    return sorted(ids[segments == n].tolist() for ids, segments in rows for n in range(1, segments.max() + 1))


def computed_tokens(model, step):
    sizes = []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(out.shape[:2].numel()))
    trained(model, step)
    hook.remove()
    return sizes


@pytest.fixture(scope="module")
def collator():
    return hp.PackedCollator(tiny("llama").config)


KINDS = {
    "decoder": ("llama", "tokens", None),
    "mixers": ("qwen3_5_text", "tokens", None),
    "padded backbone": ("bloom", "tokens", None),
    "masked": ("bert", "masked", None),
    "token classes": ("llama", "classes", "TokenClassification"),
    "pairs": ("t5", "target", None),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows_are", ["examples", "packs", "padded", "buckets", "foreign"])
def test_a_step_has_the_gradient_of_its_mean_loss(kind, rows_are):
    name, labels, head = KINDS[kind]
    model, rows = tiny(name, head=head), examples(9, labels)
    _, loss, gradient = one_by_one(model, rows, shifted=labels == "tokens")
    collate = hp.PaddingCollator(model.config, paired=kind == "pairs")
    if rows_are in ("examples", "packs"):
        collate = hp.PackedCollator(model)
    if rows_are == "packs":
        options = {"max_target_length": 64} if kind == "pairs" else {}
        rows = rows.pack(64, **options, mask_first_label=labels == "tokens")
    if rows_are == "buckets":
        rows = rows.bucket(batch_size=4, fill_batch=True)
    if rows_are == "foreign":
        collate, rows = transformers.DataCollatorForSeq2Seq(TOKENIZER), rows.add_column("note", ["text"] * 9).to_list()
    assert_trains(model, hp.StepLoader(rows, collate, batch_size=9, max_tokens=40), loss, gradient, passes=3)


def test_no_label_is_predicted_from_the_padding_on_the_left():
    model, rows = tiny("llama"), examples(9).map(lambda row: {"labels": row["input_ids"]})
    _, loss, gradient = one_by_one(model, rows, shifted=True)
    loader = hp.StepLoader(rows, hp.PaddingCollator(TOKENIZER, padding_side="left"), 9, max_tokens=60)
    assert_trains(model, loader, loss, gradient)


def test_a_collator_that_joins_examples_needs_a_prepared_model():
    model, rows = tiny("llama"), examples(9)
    _, loss, gradient = one_by_one(model, rows, shifted=True)
    loader = hp.StepLoader(rows, transformers.DataCollatorWithFlattening(), 9, max_tokens=60)
    with pytest.raises(hp.IsolationError, match="needs a prepared model"):
        trained(model, *loader)
    assert_trains(hp.prepare(model), loader, loss, gradient)
    ours = hp.PackedCollator(model)
    assert_trains(model, hp.StepLoader(rows.pack(64), lambda rows: ours(rows), 9, max_tokens=60), loss, gradient)


@pytest.mark.parametrize("wrapper", ["peft", "mixed peft", "compiled", "tuple"])
def test_the_loss_is_scaled_through_any_wrapper(wrapper):
    model, rows = tiny("llama"), examples(5)
    if "peft" in wrapper:
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), mixed="mixed" in wrapper
        )
    _, loss, gradient = one_by_one(model, rows, shifted=True)
    loader = hp.StepLoader(rows, hp.PaddingCollator(model.config), 5, max_tokens=30)
    if wrapper == "tuple":
        assert sum(model(**batch, return_dict=False)[0] for batch in next(iter(loader))).item() == pytest.approx(loss)
    else:
        assert_trains(torch.compile(model, backend="eager") if wrapper == "compiled" else model, loader, loss, gradient)


@pytest.mark.parametrize("packed", [True, False])
def test_a_pass_without_trained_tokens_adds_nothing(packed):
    model, rows = tiny("gpt2"), examples(3).to_list()
    _, loss, gradient = one_by_one(model, rows, shifted=True)
    untrained = [{"input_ids": [7] * 20, "labels": [-100] * 20}]
    collate = hp.PackedCollator(model) if packed else hp.PaddingCollator(model.config)
    assert_trains(model, hp.StepLoader(rows + untrained, collate, 4, max_tokens=20), loss, gradient)
    assert_trains(model, hp.StepLoader(untrained, collate, 4), 0, gradient * 0, passes=1)


@pytest.mark.parametrize(("weighting", "packed"), [("token", True), ("example", True), ("token", False)])
def test_loss_weights(weighting, packed):
    model, rng = hp.prepare(tiny("llama")), random.Random(0)
    rows = examples(8).map(lambda row: {"loss_weights": [rng.choice([0.5, 1.0, 3.0]) for _ in row["input_ids"]]})
    sums, counts = [], []
    for row in rows.with_format("torch"):
        logits = model(input_ids=row["input_ids"][None]).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, row["labels"][1:], reduction="none")
        sums.append(losses @ row["loss_weights"][1:]), counts.append((row["labels"][1:] != -100).sum())
    sums, counts = torch.stack(sums), torch.stack(counts)
    loss = sums.sum() / counts.sum() if weighting == "token" else (sums / counts).mean()
    loss.backward()
    collate = hp.PackedCollator(model, weighting=weighting) if packed else hp.PaddingCollator(model.config)
    assert_trains(
        model, hp.StepLoader(rows.pack(64) if packed else rows, collate, 8, 40), loss.item(), gradients(model)
    )


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("label", [lambda n: n % 2, lambda n: [n / 8, 1.0]], ids=["class", "several"])
@pytest.mark.parametrize("rows_are", ["examples", "packs", "foreign"])
def test_classifiers(name, label, rows_are):
    model = tiny(name, head="SequenceClassification", pad_token_id=TOKENIZER.pad_token_id)
    rows = examples(8).remove_columns("labels").add_column("label", list(map(label, range(8))))
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["label"]])).loss for row in rows]
    (loss := sum(losses) / 8).backward()
    collate = transformers.DataCollatorWithPadding(TOKENIZER) if rows_are == "foreign" else hp.PackedCollator(model)
    rows = rows.pack(40, keep_columns=["label"]) if rows_are == "packs" else rows
    assert_trains(model, hp.StepLoader(rows, collate, 8, max_tokens=40), loss.item(), gradients(model))


@pytest.mark.parametrize("rows_are", ["examples", "packs", "padded"])
def test_images_and_a_head_that_ignores_the_steps_items(rows_are):
    model, processor = vision.model_for("qwen3_5"), vision.processor_for("qwen3_5")
    rows, total = Dataset.from_list(vision.CHATS).encode(hp.ChatTemplate(processor)), 0
    counts = [sum(label != -100 for label in labels[1:]) for labels in rows["labels"]]
    for chat, labels, count in zip(vision.CHATS, rows["labels"], counts, strict=True):
        total += model(**vision.by_the_processor(processor, chat), labels=torch.tensor([labels])).loss * count
    (loss := total / sum(counts)).backward()
    collate = hp.PaddingCollator(processor) if rows_are == "padded" else hp.PackedCollator(model, processor)
    loader = hp.StepLoader(rows.pack(512) if rows_are == "packs" else rows, collate, 5, max_tokens=200)
    assert_trains(model, loader, loss.item(), gradients(model))


def test_masks_depend_on_the_epoch_and_not_on_the_passes():
    model, rows = tiny("bert"), examples(12).remove_columns("labels")
    collate = hp.PackedCollator(model, TOKENIZER, mlm_probability=0.3)
    loader, before = hp.StepLoader(rows, collate, 12), torch.get_rng_state()
    (first,), (second,) = loader, loader
    assert ids_in(first) != ids_in(second) and torch.equal(torch.get_rng_state(), before)
    assert_trains(model, hp.StepLoader(rows, collate, 12, max_tokens=30), *trained(model, first), passes=4)


@pytest.mark.parametrize("packed", [True, False])
def test_preference_pairs_stay_together_in_their_order(packed):
    pairs = [{"prompt": f"{n} 1 2", "chosen": " 3" * (1 + n), "rejected": " 4 5"} for n in range(7)]
    rows, model = Dataset.from_list(pairs).encode(hp.PreferenceTemplate(TOKENIZER)), tiny("llama")
    collate = hp.PackedCollator(model)

    def loss_of(batch):
        chosen, rejected = hp.example_logprobs(model(**batch).logits, batch).view(-1, 2).T
        return -(0.1 * (chosen - rejected)).sigmoid().log().mean()

    whole = loss_of(collate(rows.to_list()))
    (step,) = hp.StepLoader(rows.pack(64) if packed else rows, collate, 7, max_tokens=24)
    assert len(step) > 2
    assert sum(loss_of(batch) * batch.example_scale for batch in step.to("cpu")).item() == pytest.approx(whole.item())


def families(prefix, tails=6, count=4):
    rng = random.Random(0)
    prompts = [[5 + n] + [rng.randint(5, 99) for _ in range(prefix - 1)] for n in range(count)]
    ids = [prompt + [10 + n] * 5 for prompt in prompts for n in range(tails)]
    return Dataset.from_dict({"input_ids": ids, "labels": [[-100] * prefix + row[prefix:] for row in ids]})


@pytest.mark.parametrize("packed", [True, False])
def test_a_prefix_is_counted_once_only_where_the_model_shares_it(packed):
    model, rows = tiny("llama"), families(40)
    _, loss, gradient = one_by_one(model, rows, shifted=True)
    loader = hp.StepLoader(rows.pack(200, share_prefixes=True) if packed else rows, hp.PackedCollator(model), 24, 90)
    assert computed_tokens(model, *loader) == [70] * 4
    assert_trains(model, loader, loss, gradient)
    hp.prepare(model, share_prefixes=False)
    assert computed_tokens(model, *loader) == [90] * 12


def test_the_budget_holds_where_the_model_would_not_share_by_itself():
    model = tiny("llama")
    saves_little = [{"input_ids": [5, 5] + [n] * 49, "labels": [-100] * 50 + [n]} for n in (6, 7)]
    assert computed_tokens(model, *hp.StepLoader(saves_little, hp.PackedCollator(model), 2, max_tokens=101)) == [100]


@pytest.mark.parametrize("options", [{}, {"pad_to_multiple_of": 16}, {"pad_to_length": 48}])
@pytest.mark.parametrize("name", ["llama", "t5", "classifier", "padded"])
def test_no_batch_is_over_the_budget(name, options):
    model = tiny("t5" if name == "t5" else "llama", head="SequenceClassification" if name == "classifier" else None)
    collate = hp.PackedCollator(hp.prepare(model, share_prefixes=False), **options)
    if name == "padded":
        collate = hp.PaddingCollator(model.config, pad_to_multiple_of=options.get("pad_to_multiple_of"))
    (step,) = hp.StepLoader(examples(40, "target" if name == "t5" else "tokens"), collate, 40, max_tokens=100)
    sizes = [batch["input_ids"].numel() + (batch["labels"].numel() if name == "t5" else 0) for batch in step]
    assert 40 < max(sizes) <= 100


def test_by_default_a_pass_holds_as_much_as_the_longest_row_or_2048_tokens(collator):
    def sizes(rows):
        return [batch["input_ids"].numel() for batch in next(iter(hp.StepLoader(rows, collator, 1000)))]

    rows = numbered([100] * 120)
    assert sizes(rows) == [2000] * 6 and sizes(rows.pack(4000)) == [4000] * 3 and sizes(rows.pack(500)) == [2000] * 6


SOURCES = {
    "dataset": lambda rows: rows,
    "list": lambda rows: rows.to_list(),
    "subset": lambda rows: torch.utils.data.Subset(rows.with_format("torch"), range(len(rows))),
    "packs": lambda rows: rows.pack(24),
    "buckets": lambda rows: rows.bucket(batch_size=3, fill_batch=True),
    "stream": lambda rows: hp.shuffle(rows.to_iterable_dataset(3)),
    "stream of packs": lambda rows: rows.to_iterable_dataset(2).pack(24),
}
ROWS = numbered(random_lengths(41, 12, shortest=2))


@pytest.mark.parametrize("source", SOURCES)
def test_each_epoch_has_every_example_once_and_any_state_resumes(source, collator):
    rows = SOURCES[source](ROWS)
    loader, steps, states = hp.StepLoader(rows, collator, 4, max_tokens=16), [[], []], []
    for epoch in range(2):
        assert loader.epoch == epoch
        states.append((epoch, 0, through_json(loader.state_dict())))
        for step in loader:
            steps[epoch].append(ids_in(step))
            states.append((epoch, len(steps[epoch]), through_json(loader.state_dict())))
        assert sorted(itertools.chain(*steps[epoch])) == sorted(ROWS["input_ids"])
        assert "stream" in source or len(steps[epoch]) == len(loader) == -(-len(rows) // 4)
    assert steps[0] != steps[1]
    for epoch, done, state in states:
        resumed = hp.StepLoader(SOURCES[source](ROWS), collator, 4)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        rest = [ids_in(step) for _ in range(resumed.epoch, 2) for step in resumed]
        assert rest == steps[epoch][done:] + (steps[1] if epoch == 0 else [])


def test_later_epochs_have_other_packs(collator):
    packs = ROWS.pack(24)
    loader, stored = hp.StepLoader(packs, collator, 1), sorted(sorted(examples_of([pack])) for pack in packs)
    assert sorted(map(ids_in, loader)) == stored != sorted(map(ids_in, loader))


def test_an_epoch_that_is_left_is_over_but_a_look_does_not_undo_a_resume(collator):
    loader, whole = (hp.StepLoader(ROWS, collator, 4) for _ in range(2))
    first, second = (list(map(ids_in, whole)) for _ in range(2))
    list(itertools.islice(loader, 3))
    state = loader.state_dict()
    assert list(map(ids_in, loader)) == second
    loader.load_state_dict(state)
    assert ids_in(next(iter(loader))) == first[3]
    loader.set_epoch(0)
    assert list(map(ids_in, pickle.loads(pickle.dumps(loader)))) == list(map(ids_in, loader)) == first[3:]


def test_rows_that_failed_are_left_out_and_reported(collator):
    rows = Dataset.from_dict({"text": ["1 2", "", "3 4 5", "", "6 7"]}).map(hp.TextTemplate(TOKENIZER))
    for given in (rows.shuffle(seed=1), rows.to_list()):
        with pytest.warns(hp.DataLossWarning, match="dropped 2 of 5 rows"):
            loader = hp.StepLoader(given, collator, 3)
        assert len(loader) == 1 and len(ids_in(*loader)) == 3
    with pytest.warns(hp.DataLossWarning, match="dropped 1 of"):
        assert len(list(hp.StepLoader(rows.with_transform(lambda rows: rows), collator, 1))) == 3
    with pytest.raises(hp.DataError, match="all 2 rows were dropped"):
        hp.StepLoader(rows.select([1, 3]), collator, 3)


@loses_data
def test_what_is_refused(collator, monkeypatch):
    state = hp.StepLoader(ROWS, collator, 4).state_dict()
    for arguments, cause in [
        ((ROWS.shuffle(seed=0), collator, 4), "other rows"),
        ((ROWS.select(range(9)), collator, 4), "rows=41, and the loader has 9"),
        ((ROWS.to_iterable_dataset(), collator, 4), "streaming=False"),
        ((ROWS, collator, 5), "batch_size=4"),
        ((ROWS, collator, 4, None, 1), "seed=0"),
    ]:
        with pytest.raises(hp.SetupError, match=cause):
            hp.StepLoader(*arguments).load_state_dict(state)
    of_stream = hp.StepLoader(ROWS.to_iterable_dataset(), collator, 4).state_dict()
    with pytest.raises(hp.SetupError, match="other rows"):
        hp.StepLoader(ROWS.shuffle(seed=0).to_iterable_dataset(), collator, 4).load_state_dict(of_stream)
    for other in ({}, hp.PackSampler([1], 1).state_dict(), state | {"step": -1}):
        with pytest.raises(hp.DataError, match="not the state of a StepLoader"):
            hp.StepLoader(ROWS, collator, 4).load_state_dict(other)
    weighted = ROWS.map(lambda row: {"labels": row["input_ids"], "loss_weights": [2.0] * len(row["input_ids"])})
    for arguments, cause in [
        ((iter([]), collator, 4), "takes a Dataset"),
        (({"train": ROWS}, collator, 4), "choose a split"),
        (([{"text": "raw"}], collator, 4), "encode the rows first"),
        ((ROWS, None, 4), "must be callable"),
        ((ROWS, collator, 0), "batch_size"),
        ((ROWS, collator, 4, 0), "max_tokens"),
        ((ROWS, lambda rows: [], 4), "must give a dict"),
        ((ROWS, hp.PackedCollator(tiny("llama"), pad_to_length=64), 4, 32), "pads each row to 64"),
        ((weighted, transformers.DataCollatorForSeq2Seq(TOKENIZER), 4), "the collator would lose .*: use hp"),
        ((examples(), transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False), 1), "the rows' labels"),
        ((ROWS, transformers.DataCollatorWithFlattening(return_position_ids=False), 4), "see each other"),
    ]:
        with pytest.raises(hp.PackingError, match=cause):
            list(hp.StepLoader(*arguments))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(hp.SetupError, match="no process group"):
        list(hp.StepLoader(ROWS, collator, 4))


def test_a_step_goes_to_a_device_and_can_be_gone_through_again(collator):
    (step,) = hp.StepLoader(ROWS, collator, 41)
    (batch,) = step.to("meta")
    assert batch["input_ids"].is_meta and batch["loss_scale"] == 1 and batch["use_cache"] is False
    assert [batch.pop("labels").is_meta for _ in range(2) for batch in step] == [False, False]


def test_a_pass_that_is_trained_without_its_scale_is_noticed(recwarn):
    model = tiny("llama")
    (step,) = hp.StepLoader(examples(), hp.PaddingCollator(TOKENIZER), 7, max_tokens=40)

    def named(batch):
        return model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")})

    for batch in step:
        (named(batch).loss * batch["loss_scale"]).backward()
    torch.testing.assert_close(gradients(model), one_by_one(model, examples(), True)[2], atol=2e-5, rtol=1e-3)
    for batch in step:
        (model(**batch).logits.mean() * batch.example_scale).backward()
    assert trained(model, step) and not [each for each in recwarn if "loss_scale" in str(each.message)]
    with pytest.raises(hp.SetupError, match="without its loss_scale"):
        for batch in step.to("cpu"):
            named(batch).loss.backward()
    with pytest.warns(UserWarning, match="a loss of your own"):
        for batch in step:
            model(**batch).logits.mean().backward()


def test_a_collator_that_pads_past_the_budget_is_reported():
    collator = transformers.DataCollatorForSeq2Seq(TOKENIZER, padding="max_length", max_length=30)
    with pytest.warns(UserWarning, match="larger than max_tokens"):
        list(hp.StepLoader(examples(), collator, 7, max_tokens=40))


def test_it_needs_no_accelerate():
    program = """
        import sys
        sys.modules["accelerate"] = None
        import hf_packing as hp
        from models import examples, tiny
        model = tiny("llama")
        rows = examples().to_iterable_dataset()
        print(sum(model(**batch).loss.item() for batch in next(iter(hp.StepLoader(rows, hp.PackedCollator(model), 4)))))
    """
    assert float(run_python(program)) > 0
