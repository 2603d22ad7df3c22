"""Private names of other libraries stay in `compat/`, and still exist."""

import ast
from pathlib import Path

from helpers import CHATML, chat
from models import tiny

import hf_packing
from hf_packing.compat import transformers as internals

PACKAGE = Path(hf_packing.__file__).parent
#: Public, despite their underscore.
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def private_names(tree):
    """Those that a module imports from elsewhere, reads as attributes, or gives to getattr."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("hf_packing"):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def test_no_other_folder_touches_a_private_name():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.parent.name != "compat"}
    ours = OF_NAMED_TUPLES | {name for tree in trees.values() for name in own_names(tree)}
    foreign = {
        (path.name, name)
        for path, tree in trees.items()
        for name in private_names(tree)
        if name.startswith("_") and not name.startswith("__") and name not in ours
    }
    assert foreign == set()
    assert "_ex_iterable" in set(private_names(ast.parse((PACKAGE / "compat/nodes.py").read_text()))) - ours


def test_the_sandbox_renders_as_transformers_does(smol):
    source = "{{ messages | tojson }}{{ messages[1].thinking }}" + CHATML
    messages = chat("é", "b")["messages"]
    messages[1]["reasoning"] = "Hm."
    ours = internals.chat_environment().from_string(source).render(messages=internals.as_template_messages(messages))
    assert ours == smol.apply_chat_template(messages, chat_template=source, tokenize=False)
    assert internals.as_template_data([{"a": Path()}]) == [{"a": f"<{type(Path()).__name__}>"}]


def test_what_a_model_says_about_itself():
    from transformers import LlamaModel, MambaModel

    assert internals.attention_implementation(tiny("llama", "eager").config) == "eager"
    assert internals.passes_on_attention_arguments(LlamaModel)
    assert not internals.passes_on_attention_arguments(MambaModel)


def test_a_tokenizer_without_its_source_vocabulary(gpt2):
    slim = internals.without_source_vocabulary(gpt2)
    assert vars(gpt2).keys() - vars(slim).keys() == {"_vocab", "_merges"}
    assert internals.tokenizes_as_its_backend(slim) and slim("a b") == gpt2("a b")


def test_a_config_without_its_kernel():
    config = tiny("llama", "eager").config
    assert internals.with_default_attention(config)._attn_implementation is None
    assert internals.attention_implementation(config) == "eager"


def test_which_checkpointing_a_model_uses():
    model = tiny("llama")
    assert not internals.checkpoints_reentrantly(model)
    for reentrant in (True, False):
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        assert internals.checkpoints_reentrantly(model) == reentrant


def test_a_replica_is_known_as_one():
    from hf_packing.compat.torch import is_replica

    model = tiny("llama")
    assert is_replica(model._replicate_for_data_parallel()) and not is_replica(model)
