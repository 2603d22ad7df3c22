"""A tiny random model that has the same kinds of layer as a config describes, for running where the real one cannot."""

import re
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_packing.core.errors import SetupError

Settings = dict[str, Any]
Builder = Callable[[PreTrainedConfig], PreTrainedModel]

VOCABULARY = 128
_MAX_PARAMETERS = 50_000_000
_HEADS = 4
#: The new value of a setting, by the first pattern that matches its whole name.
_SIZES = {
    r"(?!type_|position_).*vocab(_size.*)?": VOCABULARY,
    # Windows, chunks and blocks become shorter than the examples that are tried, so that they take effect.
    r"sliding_window.*|(attention|keep)_window_size|window_size|local_radius|attention_chunk_size|floor_scale": 4,
    r"local_attention|attention_window|rel_extent|log_scaling_n_floor|heavily_compressed_attention": 4,
    r"(mamba_)?chunk_size|index_topk|indexer_budget": 8,
    r"index_block_size|index_kpool|index_compression": 2,
    r"index_num_heads": 1,
    r"mamba_(n_|num_)heads|n_mamba_heads": 2 * _HEADS,
    r"(.*_)?(n_head|heads|query_groups)": _HEADS,
    r"(mamba_)?n_groups|n_group|topk_group|(n|num)_shared_experts": 1,
    r".*(per_tok|per_token|top_?k|top_k_experts)|moe_k": 2,
    r".*(_experts|expert_num)": 4,
    r".*_rank|.*(d_state|state_size)": 8,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|d_ff|dff|d_inner|n_inner|dim_ff|feed_forward_size": 32,
    r"share_expert_dim|hc_lowrank|.*_channels?": 32,
}
_HEAD_SIZES = re.compile(r".*(head_?dim|head_size|d_head)|d_kv|dim_head|kv_channels|rotary_dim|d_rel")
_WIDTHS = re.compile(
    r".*(hidden_size.*|adapter_in_dim|adapter_input_size|embed_dim|embedding_size|embedding_dim|hidden_dim)|d_model|dim|emb_dim|n_embd|lru_width|width"
    r"|mamba_d_ssm|word_embed_proj_dim|projection_dim|output_dim|intra_bottleneck_size"
)
_DEPTHS = re.compile(r"num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers|depth|num_blocks|layers")
_TOKEN = re.compile(r".*token_(id|index)")


def miniature(config: PreTrainedConfig, build: Builder) -> PreTrainedModel:
    """A model in float32 on the CPU, in evaluation mode. Raises ``SetupError`` if none can be made to run."""
    wanted = layer_classes(skeleton(config, build))
    failure: Exception | None = None
    # Few layers are quick, but some kinds of layer first occur deep in a model. Small heads are quick too, but the
    # rotary settings may need the real size.
    for depth, small_heads in product((4, 8, None), (True, False)):
        try:
            model = _built(type(config).from_dict(_shrunk(config.to_dict(), depth, small_heads)), build)
        except Exception as error:  # a model's own code, on sizes that its authors did not try
            failure = error
            continue
        if depth is None or wanted <= layer_classes(model):
            return model
    raise SetupError(f"no small {config.model_type} model could be built ({failure!r})") from failure


def skeleton(config: PreTrainedConfig, build: Builder) -> PreTrainedModel:
    """The model without weights."""
    with torch.device("meta"):
        return build(config)


def layer_classes(model: torch.nn.Module) -> set[type]:
    return {type(module) for module in model.modules()}


def _shrunk(settings: Mapping[str, Any], depth: int | None, small_heads: bool) -> Settings:
    """A config's settings with small sizes, no dropout, and at most ``depth`` layers."""
    layers = max((value for name, value in settings.items() if _is_depth(name, value)), default=0)
    result: Settings = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            result[name] = _shrunk(value, depth, small_heads)
        elif depth is not None and _is_depth(name, value):
            result[name] = min(value, depth)
        elif isinstance(value, list | tuple):
            items = value[:depth] if len(value) == layers else value
            result[name] = [_small(str(name), item, settings, small_heads) for item in items]
        else:
            result[name] = _small(str(name), value, settings, small_heads)
    return result


def _is_depth(name: object, value: object) -> bool:
    return type(value) is int and bool(_DEPTHS.fullmatch(str(name)))


def _small(name: str, value: Any, settings: Mapping[str, Any], small_heads: bool) -> Any:
    if isinstance(value, float):
        # Larger weights make what a token sees, and its position, show in the outputs.
        return 0.0 if "drop" in name else 0.15 if name in ("initializer_range", "init_std") else value
    if type(value) is not int or value <= 1:
        return value
    if _TOKEN.fullmatch(name):
        return value if value < 4 else VOCABULARY - 1 - value % 16
    heads, width = settings.get("num_attention_heads"), settings.get("hidden_size") or value
    if name == "num_key_value_heads" and value != heads:
        return _HEADS // 2
    if name == "num_heads" and "expand" in settings:  # Mamba 2's heads fill twice the width
        return 2 * _HEADS
    if _HEAD_SIZES.fullmatch(name):
        return (16 if name == "qk_head_dim" else 8) if small_heads else value
    if _WIDTHS.fullmatch(name):
        head_size = 8 if small_heads or type(heads) is not int else width // heads
        return _HEADS * head_size * (2 if value == 2 * width or name == "mamba_d_ssm" else 1)
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)


def _built(config: PreTrainedConfig, build: Builder) -> PreTrainedModel:
    for part in (config, config.get_text_config()):
        if hasattr(part, "use_cache"):
            part.use_cache = False
    count = skeleton(config, build).num_parameters()
    if count > _MAX_PARAMETERS:
        raise SetupError(f"it would still have {count:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        model = build(config).float().eval()
        ids = torch.arange(5, 17)[None]
        with torch.no_grad():
            model(input_ids=ids, **({"decoder_input_ids": ids} if config.is_encoder_decoder else {}))
    return model
