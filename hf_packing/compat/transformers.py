"""The private names of transformers that this library uses. ``tests/compat`` pins them."""

import copy
from typing import TYPE_CHECKING, Any

from jinja2 import Environment

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_SCALARS = frozenset((str, int, float, bool, type(None)))


def chat_environment() -> Environment:
    """A copy of transformers' own sandbox, with its filters and globals."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment: Environment = _compile_jinja_template("").environment.overlay()
    return environment


def as_template_data(value: Any) -> Any:
    """The value in plain JSON types only, which is all that an untrusted template may be given."""
    if _is_plain(value):
        return value
    from transformers.utils.chat_template_utils import _plain_template_data

    return _plain_template_data(value)


def as_template_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What ``apply_chat_template`` hands on: plain data, with reasoning under each name that templates read."""
    from transformers.utils.chat_template_utils import _alias_reasoning_fields

    aliased: list[dict[str, Any]] = _alias_reasoning_fields([as_template_data(message) for message in messages])
    return aliased


def _is_plain(value: Any) -> bool:
    """Checking is several times quicker than copying."""
    if type(value) not in (dict, list):
        return type(value) in _SCALARS
    items = [*value, *value.values()] if type(value) is dict else value
    return _SCALARS.issuperset(map(type, items)) or all(type(item) is str or _is_plain(item) for item in items)


def attention_implementation(*configs: "PreTrainedConfig") -> str:
    """That of the first config that names one."""
    return next((config._attn_implementation for config in configs if config._attn_implementation), "sdpa")


def passes_on_attention_arguments(model_class: "type[PreTrainedModel]") -> bool:
    return bool(model_class._supports_attention_backend)


def tokenizes_as_its_backend(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether it has a ``tokenizers`` backend, and a call does no more than that does."""
    from transformers import PreTrainedTokenizerFast

    methods = ("__call__", "_encode_plus")
    return isinstance(tokenizer, PreTrainedTokenizerFast) and all(
        getattr(type(tokenizer), name) is getattr(PreTrainedTokenizerFast, name) for name in methods
    )


def without_source_vocabulary(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """A shallow copy without the vocabulary that its backend was built from."""
    slim = object.__new__(type(tokenizer))
    vars(slim).update({name: value for name, value in vars(tokenizer).items() if name not in ("_vocab", "_merges")})
    return slim


def with_default_attention(config: "PreTrainedConfig") -> "PreTrainedConfig":
    """A copy that asks for no kernel."""
    copied = copy.deepcopy(config)
    copied._attn_implementation = None
    return copied


def checkpoints_reentrantly(model: "PreTrainedModel") -> bool:
    functions = [
        getattr(module, "_gradient_checkpointing_func", None)
        for module in model.modules()
        if getattr(module, "gradient_checkpointing", False)
    ]
    return any(getattr(function, "keywords", {}).get("use_reentrant", True) for function in functions)


def has_own_loss_function(model: "PreTrainedModel") -> bool:
    """Whether the user has assigned ``model.loss_function``."""
    return hasattr(model, "_loss_function")
