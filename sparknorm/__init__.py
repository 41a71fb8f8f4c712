"""Neural-network inference and training on Spark, with results that ignore the partitioning."""

from sparknorm import errors, nn, optim
from sparknorm import foreign as _foreign  # noqa: F401  # A saved model may name its layers.
from sparknorm.core.random import seed
from sparknorm.formats.heads import without_head
from sparknorm.formats.hub import pretrained
from sparknorm.kernels import engine
from sparknorm.kernels.threads import threads
from sparknorm.loading import load

__version__ = "0.3.0"

__all__ = [
    "__version__",
    "engine",
    "errors",
    "load",
    "nn",
    "optim",
    "pretrained",
    "seed",
    "threads",
    "without_head",
]
