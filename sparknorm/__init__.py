"""Neural-network inference and training on Spark, with results that ignore the partitioning."""

from sparknorm import errors, nn, optim
from sparknorm.core.random import seed
from sparknorm.kernels import engine
from sparknorm.kernels.threads import threads
from sparknorm.loading import load

__version__ = "0.1.0"

__all__ = ["__version__", "engine", "errors", "load", "nn", "optim", "seed", "threads"]
