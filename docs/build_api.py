"""python docs/build_api.py: write docs/api.md from the docstrings of the public names."""

import enum
import importlib
import inspect
import re
from collections import defaultdict
from pathlib import Path

from pyspark.ml.param import Params

from sparknorm.nn import Module

FORMATS = [f".formats.{name}" for name in ("bigdl", "caffe", "onnx", "pytorch", "mlflow")]
PACKAGES = ["", ".ml", ".spark", ".nn", ".nn.init", ".optim", *FORMATS, ".testing", ".errors"]
# The packages that a page of the manual explains. The reference only sums their names up.
GUIDES = {name: name for name in ("bigdl", "caffe", "onnx", "mlflow")}
GUIDES |= {"pytorch": "onnx", "testing": "extending"}
# Layers that importers and fits build. Few users construct one, so `help()` has their arguments.
BRIEF = ("ColumnScaler", "DetectionOutput", "PriorBox", "TransformerEncoder", "EnsembleLinear")
# Base classes whose methods serve the package, or are described once for all stages.
UNLISTED = ("Record", "KeywordParams")
TARGET = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

`python docs/build_api.py` writes this page from the docstrings, which `help()` shows in full.
Every layer is a `Module`, and also takes `name=`. A class in brackets is a base class, and `...`
stands for its keyword arguments."""


def signature(name, value, base=None):
    """The call, without annotations and without the keyword arguments that `base` has too."""
    try:
        found = inspect.signature(value)
    except ValueError:  # An exception class has none.
        return name
    inherited = inspect.signature(base).parameters.values() if base else ()
    every = [p for p in found.parameters.values() if p.name not in ("self", "cls")]
    own = [p for p in every if p.kind is not p.KEYWORD_ONLY or p not in inherited]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))
    text = re.sub(r"<sparknorm\.collective\..*?>", "ALONE", text).replace("=Ellipsis", "=...")
    text = re.sub(r"<(?:function|class '\w+\.) ?(\w+).*?>", r"\1", text)
    if own != every and base is not Module:
        text = text.removesuffix(")") + (", ...)" if own else "...)")
    return name + text


def prose(value, whole=True):
    text = inspect.cleandoc(value.__doc__ or "").partition("\n\nParams:\n")[0]
    if not whole:
        return text.partition("\n\n")[0]
    text = re.sub(
        r"^Raises:\n    (\w+): (\w)", lambda m: f"Raises `{m[1]}` {m[2].lower()}", text, flags=re.M
    )
    before, *arguments = re.split(r"^(?:Args|Attributes):\n", text, flags=re.M)
    bullets = re.sub(r"^    (\w+):", r"- `\1`:", "".join(arguments), flags=re.M)
    return (before + re.sub(r"\n +", " ", bullets)).strip()


def members(kind, base):
    """The public methods and properties of `kind`, inherited ones too, that `base` lacks."""
    found = {}
    for owner in reversed(kind.__mro__):
        if not owner.__module__.startswith("sparknorm") or owner.__name__ in UNLISTED:
            continue
        for name, member in vars(owner).items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if name[0] == "_" or not inspect.isfunction(function) or name != function.__name__:
                continue
            if any(hasattr(getattr(form, name, None), "is_internal") for form in kind.__mro__):
                continue
            overrides = any(hasattr(parent, name) for parent in owner.__bases__)
            if not hasattr(base, name) and (function.__doc__ or not overrides):
                found[name if isinstance(member, property) else signature(name, function)] = (
                    function
                )
    return found


def member_list(name, kind, base, described):
    """A bullet for each method. One that an earlier class has described is only named."""
    lines, repeated = [], defaultdict(list)
    for call, function in members(kind, base).items():
        first = described.setdefault(function, name)
        if first != name:
            repeated[first].append(f"`{function.__name__}`")
        elif function.__doc__:
            lines.append(f"- `{call}` {' '.join(prose(function, whole=False).split())}")
        else:
            repeated[None].append(f"`{call}`")
    for first, calls in repeated.items():
        lines.append(f"- {', '.join(calls)}" + (f" as in `{first}`" if first else ""))
    return "\n".join(lines)


def params(stages):
    """One list for each set of stages that share params."""
    owners, groups = defaultdict(list), defaultdict(list)
    for kind in stages:
        stage = kind()
        for param in stage.params:
            default = f"={stage.getOrDefault(param)!r}" if stage.hasDefault(param) else ""
            line = f"- `{param.name}{default}`: {param.doc.replace('<', '&lt;')}"
            owners[line].append(kind.__name__)
    for line, names in owners.items():
        groups[tuple(names)].append(line)
    yield "### Params"
    yield "Each has a getter and a setter, and `setParams` sets several. None clears one."
    for names in sorted(groups, key=lambda names: (-len(names), names)):
        yield f"**{', '.join(names)}**\n\n" + "\n".join(groups[names])


def section(package, described):
    values = {name: getattr(package, name) for name in sorted(package.__all__)}
    classes = [value for value in values.values() if inspect.isclass(value)]
    guide = GUIDES.get(package.__name__.rpartition(".")[2])
    yield f"## {package.__name__}\n\n{prose(package)}" + (
        f" See [the guide]({guide}.md)." if guide else ""
    )
    for name, value in values.items():
        if inspect.isfunction(value):
            yield f"**`{signature(name, value)}`** {prose(value, not guide)}"
        elif value in classes:
            base = next((parent for parent in value.__mro__[1:] if parent in classes), None)
            is_bare = issubclass(value, (Params, enum.Enum, Exception))
            call = name if is_bare else signature(name, value, base)
            parent = "" if base in (None, Module) else f" ({base.__name__})"
            yield f"**`{call}`**{parent} {prose(value, not guide and name not in BRIEF)}"
            yield member_list(name, value, base, described)
    if stages := [kind for kind in classes if issubclass(kind, Params)]:
        yield from params(stages)


def reference():
    parts, described = [INTRODUCTION], {}
    for name in PACKAGES:
        parts += section(importlib.import_module(f"sparknorm{name}"), described)
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


if __name__ == "__main__":
    TARGET.write_text(reference(), encoding="utf-8")
