"""Settings for the table of models, where a config's defaults cannot be built or leave out a kind of layer."""

import copy

from transformers import AutoConfig, PreTrainedConfig

HEAD_SIZE = {"head_dim": 128}
HYBRID = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
CONVOLUTIONS = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
ROPE = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}
HALF_ROTARY = {"num_attention_heads": 32, "rope_parameters": ROPE}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}

SETTINGS = {
    "bailing_hybrid": {"num_hidden_layers": 2, "layer_group_size": 2, "n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    **{name: {"text_config": HALF_ROTARY} for name in ("glm4v", "glm4v_moe", "glm46v", "glmga")},
    "granitemoehybrid": HYBRID,
    "hunyuan_v1_dense": HEAD_SIZE,
    "hunyuan_v1_moe": HEAD_SIZE,
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS,
    "ministral": HEAD_SIZE,
    "nemotron": {"num_key_value_heads": 8},
    "xmod": {"default_language": "en_XX"},
}
#: Switches that change which tokens meet. Each is a case of its own.
VARIANTS = {
    "esm": {"rotary": {"position_embedding_type": "rotary"}},
    "falcon": {"ALiBi": {"alibi": True}},
    "gemma3_text": {"bidirectional": {"use_bidirectional_attention": True}},
    "qwen2": {"sliding window": SLIDING},
    "qwen3": {"sliding window": SLIDING},
}


def config_for(model_type: str, head: str, variant: str = "") -> PreTrainedConfig:
    settings = SETTINGS.get(model_type, {}) | VARIANTS.get(model_type, {}).get(variant, {})
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    if head == "CausalLM" and getattr(config, "is_decoder", None) is False:
        config.is_decoder = True
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    return config
