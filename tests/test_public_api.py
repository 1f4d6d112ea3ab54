"""The public names and their signatures are pinned. Run this file to record additions."""

import functools
import importlib.util
import inspect
import re
import tomllib
from importlib import resources
from pathlib import Path

import typer.main

from tensorweld._cli.main import app

PINNED = Path(__file__).with_name("public_api.txt")
HAS_ONNX = importlib.util.find_spec("onnx") is not None
MODULES = "chess chess.schedules init linalg models nn optim random rewrite testing tree"
MODULES += " onnx" * HAS_ONNX


def modules():
    for suffix in ["", *(f".{name}" for name in MODULES.split())]:
        yield suffix, importlib.import_module("tensorweld" + suffix)


def public(properties=property):
    """Each public name and what it holds, and the same for the members of classes."""
    for suffix, module in modules():
        for name in module.__all__:
            thing = getattr(module, name)
            yield f"tw{suffix}.{name}", thing
            if inspect.isclass(thing):
                for member, value in own_members(thing, properties).items():
                    yield f"tw{suffix}.{name}.{member}", value


def own_members(kind, properties):
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("tensorweld")]
    found = {name: value for base in bases for name, value in vars(base).items()}
    return {
        name: getattr(kind, name)
        for name, value in found.items()
        if not name.startswith("_")
        and hasattr(kind, name)
        and (inspect.isroutine(value) or isinstance(value, properties))
    }


def signature(thing):
    ours = getattr(thing, "__module__", "").startswith("tensorweld")
    if not (ours and callable(thing)) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(bare))


def commands(command, name="tensorweld"):
    for parameter in command.params:
        yield f"{name} {' '.join(parameter.opts + parameter.secondary_opts)}"
    for word, inner in getattr(command, "commands", {}).items():
        yield f"{name} {word}"
        yield from commands(inner, f"{name} {word}")


def listing():
    names = [name + signature(thing) for name, thing in public()]
    return sorted({*names, *commands(typer.main.get_command(app))})


def test_names_signatures_and_flags_are_as_pinned():
    found, pinned = set(listing()), set(PINNED.read_text(encoding="utf-8").splitlines())
    pinned = {name for name in pinned if HAS_ONNX or not name.startswith("tw.onnx.")}
    assert sorted(pinned - found) == [], "these are gone or changed, which may break programs"
    assert sorted(found - pinned) == [], f"these are new; run {Path(__file__).name} to pin them"


def test_every_public_name_has_a_docstring():
    """A method may inherit one. A class may not, nor count the signature that a dataclass gets."""
    properties = (property, functools.cached_property)

    def documented(thing):
        if inspect.isclass(thing):
            return thing.__doc__ and not thing.__doc__.startswith(thing.__name__ + "(")
        if inspect.isroutine(thing) or isinstance(thing, properties):
            return inspect.getdoc(thing)
        return not inspect.ismodule(thing) or thing.__doc__

    things = [*((f"tw{suffix}", module) for suffix, module in modules()), *public(properties)]
    assert [name for name, thing in things if not documented(thing)] == []


def test_the_package_is_marked_as_typed():
    assert (resources.files("tensorweld") / "py.typed").is_file()


def test_every_extra_that_is_named_exists():
    project = PINNED.parents[1] / "pyproject.toml"
    text = project.read_text(encoding="utf-8")
    lists = re.findall(r"tensorweld\[(.*?)\]", text)
    named = {name for names in lists for name in names.split(",")}
    assert set() < named <= set(tomllib.loads(text)["project"]["optional-dependencies"])


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n", encoding="utf-8")
