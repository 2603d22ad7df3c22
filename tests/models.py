"""Tiny random models, with windows short enough to matter."""

import random

import torch
import transformers
from datasets import Dataset

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
LLAMA = {**SIZES, "num_key_value_heads": 2}
ALTERNATING = ["sliding_attention", "full_attention"]
SEQ2SEQ = {"vocab_size": 100, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 2}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
}
MAMBA = {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
CONFIGS = {
    "llama": LLAMA,
    "qwen2": LLAMA,
    "mistral": {**LLAMA, "sliding_window": 4},
    "gemma3_text": {**LLAMA, "head_dim": 16, "sliding_window": 4, "layer_types": ALTERNATING},
    "gpt2": {"vocab_size": 100, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 24},
    "opt": {**SIZES, "ffn_dim": 32, "word_embed_proj_dim": 32},
    "bert": {**SIZES, "max_position_embeddings": 24},
    "roberta": SIZES,
    "modernbert": {**SIZES, "local_attention": 6, "layer_types": ALTERNATING, "pad_token_id": 0},
    "t5": {**SEQ2SEQ, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    "bart": {**SEQ2SEQ, **BART, "scale_embedding": True},
    "mbart": {**SEQ2SEQ, **BART},
    "bloom": {"vocab_size": 100, "hidden_size": 32, "n_layer": 1, "n_head": 2},
    "deberta-v2": {**SIZES, "relative_attention": True, "position_buckets": 8},
    "gpt_oss": {**LLAMA, "head_dim": 16, "sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {**LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": {**LLAMA, "head_dim": 16, "sliding_window": 4, "attn_logit_softcapping": 1.0},
    "deepseek_v3": {**LLAMA, **LATENT},
    "lfm2": {**LLAMA, "layer_types": ["conv", "full_attention"]},
    "mamba2": {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, **MAMBA},
    "qwen3_5_text": {**LLAMA, **LINEAR, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
}
DECODERS = ["llama", "qwen2", "mistral", "gemma3_text", "gpt2", "opt", "gpt_oss", "gemma2", "bloom"]
DECODERS += ["lfm2", "mamba2", "qwen3_5_text"]
ENCODERS = ["bert", "roberta", "modernbert", "deberta-v2"]
EAGER_ONLY = ["gpt_oss", "gemma2", "bloom", "mamba2", "deberta-v2"]
PAIRED = ["t5", "bart", "mbart"]


def tiny(name, attention="sdpa", head=None, **overrides):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | overrides)
    for setting, value in config.to_dict().items():
        if "drop" in setting and isinstance(value, float):
            setattr(config, setting, 0.0)
    config.initializer_range = config.init_std = 0.2
    config.classifier_dropout = 0.0
    head = head or ("MaskedLM" if name in ENCODERS else "Seq2SeqLM" if name in PAIRED else "CausalLM")
    attention = "eager" if name in EAGER_ONLY else attention
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation=attention)


def tiny_with_vision(name, attention):
    """Each family spells its sizes differently, so every size that it has is shrunk."""
    sizes = {**LLAMA, "head_dim": 16, "pad_token_id": 0, "initializer_range": 0.2, "embed_dim": 32, "num_heads": 2}
    sizes |= {"depth": 1, "out_hidden_size": 32, "d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
    sizes |= {"encoder_ffn_dim": 32, "output_dim": 32, "n_routed_experts": 8, "moe_num_experts": 8}
    config = transformers.AutoConfig.for_model(name)
    for part in (getattr(config, key) for key in config.sub_configs):
        for setting in sizes.keys() & part.to_dict().keys():
            setattr(part, setting, sizes[setting])
    text = config.get_text_config()
    text.rope_parameters |= {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
    for setting in ("layer_types", "mlp_layer_types"):
        if getattr(text, setting, None):
            setattr(text, setting, getattr(text, setting)[:2])
    if hasattr(text, "moe_intermediate_size"):
        text.moe_intermediate_size = [8, 8] if isinstance(text.moe_intermediate_size, list) else 8
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)


def examples(count=7, labels="tokens"):
    rng, rows = random.Random(0), []
    for _ in range(count):
        ids = [rng.randint(5, 99) for _ in range(rng.randint(4, 18))]
        made = {
            "tokens": [-100] * (len(ids) // 3 - 1) + ids[len(ids) // 3 - 1 :],
            "masked": [token if index % 3 == 1 else -100 for index, token in enumerate(ids)],
            "classes": [rng.randrange(2) for _ in ids],
            "target": [rng.randint(5, 99) for _ in range(rng.randint(2, 18))],
        }
        rows.append({"input_ids": ids, "labels": made[labels]})
    return Dataset.from_list(rows)


def gradients(model):
    found = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return found


def one_by_one(model, rows, shifted):
    """The logits of each example, and the loss and gradients with every trained token weighing the same."""
    outputs = [model(**{name: torch.tensor([row[name]]) for name in ("input_ids", "labels")}) for row in rows]
    counts = [sum(label != -100 for label in row["labels"][shifted:]) for row in rows]
    loss = sum(output.loss * count for output, count in zip(outputs, counts, strict=True)) / sum(counts)
    loss.backward()
    return [output.logits[0].detach() for output in outputs], loss.item(), gradients(model)


def packed_step(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss.item(), gradients(model)


#: Trainers use a GPU if there is one.
ONE_STEP = {"max_steps": 1, "use_cpu": not torch.cuda.is_available(), "bf16": False}
ONE_STEP |= {"report_to": "none", "logging_steps": 1, "disable_tqdm": True}
ONE_SGD_STEP = ONE_STEP | {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "save_strategy": "no"}


def trained_once(trainer):
    """The gradients of a trainer's step under `ONE_SGD_STEP`, from how far the weights move."""

    def weights():
        return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters() if weight.requires_grad])

    before = weights().cpu()
    trainer.train()
    return before - weights().cpu()
