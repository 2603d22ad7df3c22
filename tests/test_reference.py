"""The reference lists the real signatures and flags, and the troubleshooting page quotes real messages."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import typer

import hf_packing as hp
from hf_packing.cli.app import app
from hf_packing.executors.dataset.cache import Caching

DOCS = Path(__file__).parents[1] / "docs"
REFERENCE = (DOCS / "reference.md").read_text(encoding="utf-8")
SECTIONS = re.findall(r"^### ([^\n]+)\n(.*?)(?=^##|\Z)", REFERENCE, re.DOTALL | re.MULTILINE)
ENTRIES = {title.strip("`"): text for title, text in SECTIONS}
PUBLIC = [*hp.__all__, *hp._NEED_TORCH]
COMMANDS = typer.main.get_command(app).commands
# These take no arguments of their own.
WITHOUT_SIGNATURE = {"PackingError", "SetupError", "DataError", "IsolationError", "DataLossWarning", "__version__"}
STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def rows_under(text, *headers):
    """The cells of each row, in the tables whose first column has one of these headers."""
    tables = [table.splitlines() for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)]
    cells = [[[cell.strip() for cell in line.split("|")[1:-1]] for line in table] for table in tables]
    return [row for header, _, *rows in cells if header[0] in headers for row in rows]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def parameters_of(function):
    """Each parameter's name, kind and default, with no annotation."""
    parameters = inspect.signature(function).parameters.values()
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    return [(p.name, p.kind, made.get(p.name, p.default)) for p in parameters if p.name != "self"]


def parameters_in(signature):
    """The same for a signature as the reference writes it."""
    names = {}
    exec(f"def function{signature[signature.index('(') :]}: ...", names)
    return parameters_of(names["function"])


def test_the_entries_are_the_public_names():
    titles = [title.strip("`") for title, _ in SECTIONS if title.startswith("`")]
    assert sorted(titles) == sorted([*PUBLIC, *(f"hf-packing {name}" for name in COMMANDS)])
    overview = [name for _, names in rows_under(REFERENCE, "Job") for name in quoted(names)]
    assert sorted(overview) == sorted(titles)


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in WITHOUT_SIGNATURE])
def test_an_entry_has_the_real_signature_and_explains_each_argument(name):
    real = parameters_of(getattr(hp, name))
    (signature,) = re.findall(rf"^```\n({name}\(.*?\))\n```", ENTRIES[name], re.DOTALL | re.MULTILINE)
    assert parameters_in(signature) == real

    rows = rows_under(ENTRIES[name], "Argument", "Field")
    assert [row[0] for row in rows] == [f"`{STARS.get(kind, '')}{argument}`" for argument, kind, _ in real]
    for (_, listed, meaning), (argument, kind, default) in zip(rows, real, strict=True):
        assert meaning, argument
        if default is inspect.Parameter.empty:
            assert listed == ("" if kind in STARS else "required"), argument
        else:
            assert repr(ast.literal_eval(listed.strip("`"))) == repr(default), argument


@pytest.mark.parametrize(
    ("name", "instance"),
    [
        ("Template", hp.Template()),
        ("Plan", hp.plan_packs([1], 1)),
        ("AspectRatio", hp.AspectRatio()),
        ("Report", hp.Report(0)),
        ("StepLoader", hp.StepLoader([], list, 1)),
        ("PackSampler", hp.PackSampler([1], 1)),
        ("PackSampler", hp.BucketSampler([1], batch_size=1)),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_an_entry_lists_the_real_members(name, instance):
    members = [member for row in rows_under(ENTRIES[name], "Member", "Field") for member in quoted(row[0])]
    listed = {member.partition("(")[0] for member in members}
    if dataclasses.is_dataclass(instance):
        listed |= {field.name for field in dataclasses.fields(instance)}
    assert {member for member in dir(instance) if not member.startswith("_")} <= listed <= set(dir(instance))
    for method in (member for member in members if "(" in member):
        assert parameters_in(method) == parameters_of(getattr(instance, method.partition("(")[0])), method


def test_the_result_of_verify_is_listed():
    result = inspect.get_annotations(hp.verify)["return"]
    listed = [row[0] for row in rows_under(ENTRIES["verify"], "Result")]
    assert listed == [f"`{field.name}`" for field in dataclasses.fields(result)]


def test_the_caching_options_are_listed():
    rows = rows_under(ENTRIES["Caching options"], "Option")
    listed = {name.strip("`"): ast.literal_eval(default.strip("`")) for name, default, _ in rows}
    assert listed == {**dataclasses.asdict(Caching()), "cache_file_names": None}


def shown_default(option):
    if option.required:
        return "required"
    if option.default is False:
        return "off"
    return "" if option.default in (None, "") else f"`{option.default}`"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_lists_its_real_flags_with_their_defaults(name):
    rows = rows_under(ENTRIES["Flags of all commands"] + ENTRIES[f"hf-packing {name}"], "Flag")
    options = [option for option in COMMANDS[name].params if option.param_type_name == "option"]
    assert {flag: default for flags, default, _ in rows for flag in quoted(flags)} == {
        flag: shown_default(option) for option in options for flag in (*option.opts, *option.secondary_opts)
    }


def strings_in(path):
    """Python joins adjacent literals before this sees them. A docstring is no message."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [node.value for node in constants if isinstance(node.value, str)]


def test_troubleshooting_quotes_real_messages():
    source = "\0".join(text for path in Path(hp.__file__).parent.rglob("*.py") for text in strings_in(path))
    rows = rows_under((DOCS / "troubleshooting.md").read_text(encoding="utf-8"), "Message")
    assert rows and all(len(row) == 3 and all(row) and quoted(row[0]) for row in rows)
    assert [message for row in rows for message in quoted(row[0]) if message not in source] == []
