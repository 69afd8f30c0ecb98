"""Whatever was released stays. public.txt lists it, a fact a line: add lines to it, and never take one out."""

import importlib
import inspect
import re
from pathlib import Path

import typer
from pydantic import BaseModel

from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import keys_of
from snugrl.cli.app import app

PINNED = Path(__file__).with_name("public.txt")
REFERENCE = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs" / "api").glob("*.md"))
MODULES = ("snugrl", "snugrl.algorithms", "snugrl.extend", "snugrl.replay", "snugrl.sb3")
MADE_BY_SNUGRL = ("Policy", "Spec", "Algorithm", "Conformance")


def arguments(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    for index, each in enumerate(parameters):
        place = {each.POSITIONAL_ONLY: index, each.POSITIONAL_OR_KEYWORD: f"{index}:{each.name}"}.get(each.kind)
        place = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, each.name if place is None else place)
        yield f"{name}({place}{'' if each.default is each.empty else f'={each.default!r}'})"


def facts(name, thing, documented):
    yield name
    if not inspect.isclass(thing):
        yield from arguments(name, thing)
        return
    for owner in (each for each in thing.__mro__ if each.__module__.startswith("snugrl")):
        members = dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
        for key, member in members.items():
            if not documented(key):
                continue
            yield f"{name}.{key}"
            if inspect.isfunction(member := getattr(member, "__func__", member)) and not issubclass(thing, BaseModel):
                yield from arguments(f"{name}.{key}", member)
    fields = enumerate(getattr(thing, "_fields", ()))
    yield from (f"{name}[{index}] is {field}" for index, field in fields if documented(field))


def exported():
    for module in map(importlib.import_module, MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def documented_members():
    """A class's members are public where the API reference lists them."""
    entries = re.findall(r"(?m)^::: (\S+)\n(?: +options:\n +members: \[(.*)\])?", REFERENCE)
    return {name: set(re.findall(r"\w+", members)) for name, members in entries}


def surface(*, private_members):
    listed = documented_members()
    for name, thing in exported():
        members = listed[name] if thing.__name__ in MADE_BY_SNUGRL else listed[name] | {"__init__"}
        yield from facts(name, thing, (lambda _: True) if private_members else members.__contains__)
    yield from (f"command {flag}" for each in typer.main.get_command(app).params for flag in each.opts)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {flag}" for each in command.params for flag in each.opts if "-" in flag)
    for algo in ALGORITHMS:
        yield f"algorithm {algo}"
        yield from (f"setting {key}" for key in keys_of(algo, {}))


def test_the_api_reference_has_every_public_name():
    assert set(documented_members()) == {name for name, _ in exported()}


def test_nothing_that_was_released_is_gone():
    gone = set(PINNED.read_text().splitlines()) - set(surface(private_members=True))
    assert not gone, "Programs rely on these. Put them back."


def test_nothing_new_is_unlisted():
    new = set(surface(private_members=False)) - set(PINNED.read_text().splitlines())
    assert not new, f"Once released, these must stay. Add them to {PINNED.name}, or make them private."
