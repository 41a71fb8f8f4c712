"""Optimizers, schedules and the training loop. None of it needs Spark."""

from sparknorm.optim.fitting.local import fit
from sparknorm.optim.fitting.loop import FitResult
from sparknorm.optim.rules.optimizers import SGD, Adam, AdamW, Optimizer, Update
from sparknorm.optim.rules.schedules import (
    Constant,
    Cosine,
    Inverse,
    MultiStep,
    Polynomial,
    Schedule,
    Step,
)
from sparknorm.optim.step.trainer import Trainer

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
