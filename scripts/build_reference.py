"""Build the API reference from the docstrings: `python scripts/build_reference.py OUT`."""

import argparse
import warnings
from pathlib import Path

from pdoc import doc, render

import tensorweld

MODULES = "chess chess.schedules init linalg models nn onnx optim random rewrite testing tree"


def public_modules() -> dict[str, doc.Module]:
    vars(tensorweld)["bfloat16"] = tensorweld.bfloat16  # pdoc asks no module's `__getattr__`
    names = ["tensorweld", *(f"tensorweld.{name}" for name in MODULES.split())]
    modules = {name: doc.Module.from_name(name) for name in names}
    for name, module in modules.items():  # those that load on first use are in no `__all__`
        module.submodules = [x for path, x in modules.items() if path.rpartition(".")[0] == name]
    return modules


def adopt_members(kind: doc.Class, public: set[str]) -> None:
    """A private base has no page, so its members stand with each class that inherits them."""
    for (module, base), members in kind.inherited_members.items():
        if module.startswith("tensorweld") and base not in public:
            # A tensor's `view` and its like only raise, to say what to use instead.
            kind.own_members += [x for x in members if hasattr(kind.obj, x.name)]


def build(out: Path) -> None:
    modules = public_modules()
    classes = [x for module in modules.values() for x in module.classes]
    for kind in classes:
        adopt_members(kind, {x.name for x in classes})
    render.configure(docformat="google", search=False, show_source=False)
    for name, module in modules.items():
        page = out / f"{name.replace('.', '/')}.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(render.html_module(module, modules), encoding="utf-8")
    (out / "index.html").write_text(render.html_index(modules), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for index.html and the other pages")
    # Aliases such as `Operand` are then shown by their names, which reads better anyway.
    warnings.filterwarnings("ignore", "Error parsing type annotation")
    build(parser.parse_args().out)
