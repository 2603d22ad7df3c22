"""A program that follows the docs keeps working. `released_api.json` lists the calls that must still be taken."""

import inspect
import json
from pathlib import Path

import pytest
import typer

import hf_packing as hp
from hf_packing.cli.app import app

RELEASED = json.loads((Path(__file__).parent / "released_api.json").read_text())


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_takes_the_same_calls(name):
    released, current = RELEASED["names"][name], getattr(hp, name)
    assert set(released["members"]) <= {*dir(current), *getattr(current, "__dataclass_fields__", ())}
    if released["parameters"] is not None:
        now = parameters_of(current)
        assert [parameter for parameter in released["parameters"] if parameter not in now] == []
        positional = [parameter for parameter in released["parameters"] if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional
        assert [p for p in now if p not in released["parameters"] and p[2] is None and "VAR" not in p[1]] == []


def test_the_released_flags_remain():
    commands = typer.main.get_command(app).commands
    for name, flags in RELEASED["flags"].items():
        assert set(flags) <= {
            flag for option in commands[name].params if option.param_type_name == "option" for flag in option.opts
        }


def test_nothing_is_exported_by_accident():
    assert {*hp.__all__, *hp._NEED_TORCH} - RELEASED["names"].keys() == {
        "__version__",
        "load_rows",
        "prepare",
        "unprepare",
        "PreferenceTemplate",
        "example_logprobs",
        "shuffle",
        "mix",
        "StepLoader",
    }
