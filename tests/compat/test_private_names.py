"""Private names of other libraries stay in `compat/`, and still exist."""

import ast
import pkgutil
from pathlib import Path
from types import SimpleNamespace

from datasets import Dataset
from helpers import CHATML, chat, run_python
from models import tiny

import hf_packing
from hf_packing.compat import patches
from hf_packing.compat import transformers as internals

PACKAGE = Path(hf_packing.__file__).parent
#: Public, despite their underscore.
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}
#: For each file, the private names that it reads on other objects of ours.
OF_OUR_OBJECTS = {
    "cli/choice.py": {"_select"},
    "io/hub/check.py": {"_stamp"},
    "samplers/in_loaders.py": {"_batches", "_deal_to", "_earlier", "_fixed_length", "_start", "_state", "_taken"},
    "templates/preference.py": {"_example", "_variables", "_recipe", "_render", "_today", "_on_day"},
    "templates/tokenizing/fast_engine.py": {"_agrees"},
    "training/verify.py": {"_images"},
    "transforms/encode.py": {"_takes_images", "_weighted", "_warm_up", "_meets_weights", "_stamp", "_has_users_code"},
    "transforms/map.py": {"_takes_images", "_with_option"},
    "templates/base.py": {"_with_option"},
    "templates/own_code.py": {"_settings"},
    "transforms/encoders.py": {"_encode_table", "_rows_of", "_select", "_output"},
}


def private_names(source):
    """Those that a module imports from elsewhere, or uses on anything but `self`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("hf_packing"):
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {part for alias in node.names for part in alias.name.split(".")}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            names.add(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            names.add(str(getattr(node.args[1], "value", "")))
    return {name for name in names if name.startswith("_") and not name.startswith("__")} - OF_NAMED_TUPLES


def test_no_other_folder_touches_a_private_name():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "compat"]
    found = {path.relative_to(PACKAGE).as_posix(): private_names(path.read_text()) for path in paths}
    assert {path: names for path, names in found.items() if names} == OF_OUR_OBJECTS


def test_a_private_name_is_found_even_if_we_define_it_too():
    assert private_names("class Ours:\n def _save(self, trainer): self._save(), trainer._save()") == {"_save"}


def test_every_patch_is_made_and_can_be_undone():
    import trl

    def methods():
        return [pkgutil.resolve_name(patch.theirs) for patch in patches.PATCHES]

    hf_packing.prepare(tiny("llama")), trl.SFTTrainer, patches.apply(patches.When.STEP_LOADER)
    patched = methods()
    patches.undo()
    try:
        assert methods() == [method.__wrapped__ for method in patched] and not hasattr(Dataset, "pack")
    finally:
        for when in patches.When:
            patches.apply(when)
    assert [method.__wrapped__ for method in methods()] == [method.__wrapped__ for method in patched]


def test_importing_us_imports_no_trainer_and_no_torch_of_ours():
    program = """
        import sys
        sys.modules["torch"] = None
        import hf_packing
        assert not any(name.startswith(("hf_packing.training", "transformers.trainer")) for name in sys.modules)
    """
    run_python(program)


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


def test_how_a_trainer_holds_back_the_gradients_of_a_model_that_transformers_has_sharded():
    from transformers import Trainer, trainer

    assert callable(Trainer._defer_fsdp_gradient_reduction)
    assert trainer.is_fsdp_managed_module(SimpleNamespace(_is_fsdp_managed_module=True))


def test_a_replica_is_known_as_one():
    from hf_packing.compat.torch import is_replica

    model = tiny("llama")
    assert is_replica(model._replicate_for_data_parallel()) and not is_replica(model)
