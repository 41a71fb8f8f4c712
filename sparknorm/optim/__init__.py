"""Optimizers, schedules and the training loop. None of it needs Spark."""

from sparknorm.optim.local import fit
from sparknorm.optim.loop import FitResult
from sparknorm.optim.optimizers import SGD, Adam, AdamW, Optimizer, Update
from sparknorm.optim.schedules import (
    Constant,
    Cosine,
    Inverse,
    MultiStep,
    Polynomial,
    Schedule,
    Step,
)
from sparknorm.optim.trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Constant",
    "Cosine",
    "FitResult",
    "Inverse",
    "MultiStep",
    "Optimizer",
    "Polynomial",
    "Schedule",
    "Step",
    "Trainer",
    "Update",
    "fit",
]
