"""Neural-network inference and training on Spark, with results that ignore the partitioning."""

import importlib
from typing import TYPE_CHECKING

from sparknorm import errors, nn, optim
from sparknorm import foreign as _foreign  # noqa: F401  # A saved model may name its layers.
from sparknorm.core.random import seed
from sparknorm.formats.heads import without_head
from sparknorm.formats.hub import pretrained
from sparknorm.kernels import engine
from sparknorm.kernels.threads import threads
from sparknorm.loading import load

if TYPE_CHECKING:
    from sparknorm.models.fitting import fit
    from sparknorm.models.model import Model

__version__ = "0.3.0"

__all__ = [
    "Model",
    "__version__",
    "engine",
    "errors",
    "fit",
    "load",
    "nn",
    "optim",
    "pretrained",
    "seed",
    "threads",
    "without_head",
]

# These bring pandas and pyarrow, which a net alone does not need.
_IMPORTED_ON_DEMAND = {"Model": "sparknorm.models.model", "fit": "sparknorm.models.fitting"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_IMPORTED_ON_DEMAND[name]), name)
