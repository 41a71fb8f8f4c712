"""Marking methods that other files of the package call, but that are no promise to users."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def internal(method: F) -> F:
    """Leave a method of a public class, and its overrides, out of the API reference and check."""
    vars(method)["is_internal"] = True
    return method
