"""How a file names a class, so that loading finds that class and no namesake of it."""

import inspect
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

_PLAIN = (bool, int, float, str, bytes, np.generic, type(None))


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("sparknorm.")


def type_name(cls: type) -> str:
    """sparknorm's classes go by their bare names, so that they can move between its files."""
    return cls.__name__ if is_built_in(cls) else f"{cls.__module__}.{cls.__name__}"


def variant_of(cls: type) -> str | None:
    """What tells the classes of one factory function apart: the values that each has captured.

    None for a class that no function made, or that has captured nothing with a stable name.
    """
    if "<locals>" not in cls.__qualname__:
        return None
    named = {f"{name}={text}" for name, value in _captured(cls) if (text := _stable_text(value))}
    return ", ".join(sorted(named)) or None


def _captured(cls: type) -> Iterator[tuple[str, object]]:
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and member.__module__ == cls.__module__:
            for variable, cell in zip(
                member.__code__.co_freevars, member.__closure__ or (), strict=True
            ):
                with suppress(ValueError):  # The variable has no value yet.
                    if cell.cell_contents is not cls:
                        yield variable, cell.cell_contents
        elif not name.startswith("_") and isinstance(member, _PLAIN):
            yield name, member


def _stable_text(value: object) -> str | None:
    """A description that is the same in every process, if there is one."""
    if isinstance(value, _PLAIN):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, tuple):
        return f"({', '.join(str(_stable_text(item)) for item in value)})"
    return getattr(value, "__name__", None) if callable(value) else None
