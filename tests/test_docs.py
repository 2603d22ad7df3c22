import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import SMOL, loses_data

import hf_packing as hp
from hf_packing.cli.app import run

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.copy(ROOT / "scripts" / "sample_chats.jsonl", tmp_path / "chats.jsonl")
    monkeypatch.chdir(tmp_path)


@loses_data
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_the_python_examples(name, request, monkeypatch, smol, gpt2):
    code = "\n".join(blocks(name, "python"))
    if "push_to_hub" in code:
        # The loopback Hub holds no models.
        monkeypatch.setattr("hf_packing.templates.base.load_tokenizer", {SMOL: smol, "openai-community/gpt2": gpt2}.get)
        request.getfixturevalue("hub")
    names = {"__name__": "example"}
    exec(compile(code, name, "exec"), names)
    assert names["hp"] is hp


@loses_data
def test_the_command_line_examples():
    commands = [shlex.split(line) for line in blocks("cli.md", "bash")[0].splitlines()]
    assert [run(command[1:]) for command in commands] == [0, 0, 0]
    assert Path("lengths.png").exists() and len(hp.load_packed("out"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_links_lead_somewhere():
    for page in PAGES.values():
        for file, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        ):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, file, anchor)


def names_in_code(text):
    """Whole names, and only within backticks: the word "pack" in a sentence documents nothing."""
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))


def test_every_public_name_is_documented():
    assert names_in_code("a pack, `unpack` and `hp.pack_on_ray(x)`") == {"unpack", "hp", "pack_on_ray", "x"}
    shown = set().union(*(names_in_code(page.read_text()) for page in PAGES.values()))
    assert [name for name in [*hp.__all__, *hp._NEED_TORCH] if name not in shown] == []
