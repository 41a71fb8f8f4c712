"""python docs/build_api.py: write docs/api.md from the docstrings of the public names."""

import importlib
import inspect
import re
from pathlib import Path

PACKAGES = [
    "sparknorm",
    "sparknorm.nn",
    "sparknorm.nn.init",
    "sparknorm.optim",
    "sparknorm.spark",
    "sparknorm.ml",
    "sparknorm.formats.bigdl",
    "sparknorm.formats.caffe",
    "sparknorm.formats.onnx",
    "sparknorm.formats.pytorch",
    "sparknorm.formats.mlflow",
    "sparknorm.testing",
    "sparknorm.errors",
]
TARGET = Path(__file__).with_name("api.md")


def signature(name, value):
    try:
        found = inspect.signature(value)
    except ValueError:  # An exception class has none.
        return name
    bare = [
        p.replace(annotation=p.empty)
        for p in found.parameters.values()
        if p.name not in ("self", "cls")
    ]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return name + re.sub(
        r"<sparknorm\.collective\..*?>", "ALONE", re.sub(r"<function (\w+).*?>", r"\1", text)
    )


def prose(value):
    text = inspect.cleandoc(value.__doc__ or "").partition("\n\nParams:\n")[0]
    before, _, arguments = text.partition("Args:\n")
    bullets = re.sub(r"^    (\w+):", r"- `\1`:", arguments, flags=re.M)
    return (before + re.sub(r"\n +", " ", bullets)).strip()


def members(kind):
    for name, member in vars(kind).items():
        function = (
            member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        )
        if inspect.isfunction(function) and name == function.__name__ and name[0] != "_":
            inherited = any(hasattr(base, name) for base in kind.__bases__)
            forms = (getattr(base, name, None) for base in kind.__mro__)
            is_internal = any(hasattr(form, "is_internal") for form in forms)
            if (function.__doc__ or not inherited) and not is_internal:
                call = name if isinstance(member, property) else signature(name, function)
                yield f"- `{call}` {' '.join(prose(function).split())}".rstrip()


def params(stage):
    yield "| Param | Default | Meaning |\n|---|---|---|"
    for param in stage.params:
        default = f"`{stage.getOrDefault(param)}`" if stage.hasDefault(param) else ""
        yield f"| `{param.name}` | {default} | {param.doc.replace('<', '&lt;')} |"


def sections():
    yield "# API reference\n\nWritten from the docstrings by `python docs/build_api.py`."
    for name in PACKAGES:
        package = importlib.import_module(name)
        yield f"## {name}\n\n{prose(package)}"
        for public in sorted(package.__all__):
            value = getattr(package, public)
            if inspect.isclass(value) or inspect.isfunction(value):
                yield f"### {public}\n\n`{signature(public, value)}`\n\n{prose(value)}"
            if name == "sparknorm.ml":
                yield "\n".join(params(value()))
            elif inspect.isclass(value) and (listed := "\n".join(members(value))):
                yield listed


def reference():
    return "\n\n".join(section.strip() for section in sections()) + "\n"


if __name__ == "__main__":
    TARGET.write_text(reference(), encoding="utf-8")
