"""The training loop of one worker. It knows nothing of Spark."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core import tree
from sparknorm.core.module import Module
from sparknorm.errors import DataError, TrainingError
from sparknorm.moments import Moments
from sparknorm.nn import statistics
from sparknorm.optim.checkpoint import Checkpoint
from sparknorm.optim.order import RowOrder
from sparknorm.optim.settings import FitSettings, History, Position
from sparknorm.optim.shard import Shard
from sparknorm.optim.trainer import Trainer

ProgressCallback = Callable[[Mapping[str, float]], None]

_SECONDS_BETWEEN_REPORTS = 0.25


class FitResult(NamedTuple):
    """The trained module, in evaluation mode, and one dict for each epoch."""

    module: Module
    history: History


class Fit:
    """Every rank builds one and calls `run`. Each decision rests on sums that all ranks share."""

    def __init__(
        self,
        module: Module,
        settings: FitSettings,
        training: Shard,
        validation: Shard,
        collective: Collective,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        self._settings = settings
        self._training = training
        self._validation = validation
        self._collective = collective
        self._on_progress = on_progress if collective.rank == 0 else None
        self._order = RowOrder(training.bucket_counts, collective)
        if not self._order.rows:
            raise DataError("there are no rows to train on")
        data = np.array(
            [len(training), training.checksum, len(validation), validation.checksum], np.uint64
        )
        collective.all_reduce(data)
        self._validates = bool(data[2])
        if settings.patience and not self._validates:
            raise DataError("early stopping (patience) needs validation rows, and there are none")
        self._per_epoch = -(-self._order.rows // settings.batch_size)
        self._total = settings.max_epochs * self._per_epoch
        self._total = min(self._total, settings.max_steps or self._total)
        self._trainer = Trainer(
            module,
            settings.optimizer,
            settings.criterion,
            collective,
            total_steps=self._total,
            steps_per_epoch=self._per_epoch,
        )
        self._current = tree.flatten(self._trainer.module).arrays
        self._best = {k: v.copy() for k, v in self._current.items()} if settings.patience else {}
        self._state = self._trainer._arrays() | {f"best/{k}": v for k, v in self._best.items()}
        self._checkpoint = None
        self._position = Position()
        if settings.checkpoint_dir is not None:
            self._checkpoint = Checkpoint(module, settings, data.tolist(), self._total, collective)
            self._position = self._checkpoint.restore(self._state)
            self._trainer.steps = self._position.step

    def run(self) -> FitResult:
        position, patience = self._position, self._settings.patience
        while position.step < self._total and not (patience and position.stale_epochs >= patience):
            self._run_epoch()
        self._check_finite()
        if position.best_loss is not None:
            _copy(self._best, self._current)
        module = self._trainer.module.clone()
        if self._settings.precise_statistics and statistics.fitted_layers(module):
            module = statistics.fit_by_depth(module, self._scan_moments, ddof=1)
        return FitResult(module.evaluate(), position.history)

    def _run_epoch(self) -> None:
        settings, position = self._settings, self._position
        epoch, done = divmod(position.step, self._per_epoch)
        # A fit that max_steps cut short, and that now goes on, has recorded part of this epoch.
        del position.history[epoch:]
        if not done:
            position.epoch_loss = position.epoch_weight = position.epoch_seconds = 0.0
            position.epoch_rows = 0
        started = time.perf_counter() - position.epoch_seconds
        reported = 0.0
        batches = self._order.batches(settings.seed, epoch, settings.batch_size, done)
        for index, (rows, keys) in enumerate(batches, done + 1):
            loss, weight = self._trainer._step(*self._training.take(rows), keys)
            position.step += 1
            position.epoch_loss += loss
            position.epoch_weight += weight
            position.epoch_rows = min(index * settings.batch_size, self._order.rows)
            position.epoch_seconds = time.perf_counter() - started
            if index == self._per_epoch or position.step == self._total:
                break
            if settings.checkpoint_interval and position.step % settings.checkpoint_interval == 0:
                self._save()
            if position.epoch_seconds - reported > _SECONDS_BETWEEN_REPORTS:
                reported = position.epoch_seconds
                self._report(self._summary(epoch))
        record = self._summary(epoch) | self._validate()
        position.history.append(record)
        if settings.patience:
            self._track_best(record["validation_loss"])
        self._save()
        self._report(record)

    def _summary(self, epoch: int) -> dict[str, float]:
        position = self._position
        return {
            "epoch": epoch + 1,
            "step": position.step,
            "loss": position.epoch_loss / (position.epoch_weight or 1),
            "rows_per_second": position.epoch_rows / position.epoch_seconds,
            "seconds": position.epoch_seconds,
        }

    def _report(self, record: dict[str, float]) -> None:
        if self._on_progress is not None:
            self._on_progress(record | {"total_steps": self._total})

    def _validate(self) -> dict[str, float]:
        if not self._validates:
            return {}
        criterion, predict = self._settings.criterion, self._trainer.module.compile()
        totals = np.zeros(4)  # loss, weight, weight classified, weight classified right
        for x, target, weights in self._validation.scan(self._settings.batch_size):
            output = predict(x)
            totals[:2] += criterion.apply(output, target)[0] @ weights, weights.sum()
            probabilities = criterion.probabilities(output)
            if probabilities is not None and probabilities.ndim == 2:
                right = probabilities.argmax(axis=1) == target.reshape(-1).round()
                totals[2:] += weights.sum(), right @ weights
        self._collective.all_reduce(totals)
        loss, weight, classified, right_weight = totals.tolist()
        if not np.isfinite(loss):
            raise TrainingError(f"the validation loss became {loss} at step {self._position.step}")
        accuracy = {"validation_accuracy": right_weight / classified} if classified else {}
        return {"validation_loss": loss / (weight or 1), **accuracy}

    def _track_best(self, loss: float) -> None:
        position = self._position
        if position.best_loss is None or loss < position.best_loss:
            position.best_loss, position.stale_epochs = loss, 0
            _copy(self._current, self._best)
        else:
            position.stale_epochs += 1

    def _save(self) -> None:
        if self._checkpoint is not None:
            self._check_finite()
            self._checkpoint.save(self._position, self._state)

    def _check_finite(self) -> None:
        """The loss of the next step would tell, but by then a good checkpoint would be gone."""
        for path, array in self._current.items():
            if not np.isfinite(array).all():
                raise TrainingError(f"{path} became NaN or infinite at step {self._position.step}")

    def _scan_moments(self, module: Module, pending: list[str]) -> statistics.LayerMoments:
        batches = (rows.x for rows in self._training.scan(self._settings.batch_size))
        local = statistics.observe(module, pending, batches)
        total: statistics.LayerMoments = {}
        for path in pending:
            packed = local[path].pack() if path in local else np.empty(0)
            for part in self._collective.all_gather(packed):
                if len(part):
                    statistics.merge_into(total, {path: Moments.unpack(part)})
        return total


def _copy(source: dict[str, Array], target: dict[str, Array]) -> None:
    for name, array in source.items():
        target[name][...] = array
