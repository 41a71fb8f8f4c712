"""The training loop of one worker. It knows nothing of Spark."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core import tree, type_inference
from sparknorm.core.module import Module
from sparknorm.errors import DataError, TrainingError
from sparknorm.nn import Quantiles
from sparknorm.nn.norms import statistics
from sparknorm.nn.tables.encoder import CodeEncoder
from sparknorm.optim.data.inputs import empty_output, with_id_counts
from sparknorm.optim.data.order import RowOrder, batch_count
from sparknorm.optim.data.shard import Shard
from sparknorm.optim.fitting.calibration import calibrated
from sparknorm.optim.fitting.checkpoint import Checkpoint, CheckpointFiles
from sparknorm.optim.fitting.gathering import gathered
from sparknorm.optim.fitting.levelling import level
from sparknorm.optim.fitting.member_weights import weigh_members
from sparknorm.optim.fitting.settings import FitSettings, History, Position
from sparknorm.optim.step.rehearsal import Rehearsing, RehearsingTrainer
from sparknorm.optim.step.trainer import Trainer
from sparknorm.summaries.exact import ExactMoments

ProgressCallback = Callable[[Mapping[str, float]], None]

# A report has this key while its epoch goes on.
MID_EPOCH = "mid_epoch"
_SECONDS_BETWEEN_REPORTS = 0.25
# Label statistics are counted in pieces of at most this size.
_COUNTED_ROWS, _COUNTED_BYTES = 1 << 15, 4 << 20


class TargetError(DataError):
    """A target does not suit the criterion. A caller that knows its column adds the name."""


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
        shares_checkpoint_dir: bool = False,
        checkpoint_files: CheckpointFiles | None = None,
    ) -> None:
        self._settings = settings
        # After `run`, this is calibrated if it can be.
        self.criterion = settings.criterion
        self._training = training
        self._validation = validation
        self._collective = collective
        self._on_progress = on_progress if collective.rank == 0 else None
        data = np.array(
            [len(training), training.checksum, len(validation), validation.checksum], np.uint64
        )
        collective.all_reduce(data)
        rows, self._validates = int(data[0]), bool(data[2])
        if not rows:
            raise DataError("there are no rows to train on")
        if settings.patience and not self._validates:
            raise DataError("early stopping (patience) needs validation rows, and there are none")
        module = self._sized(module)
        self._check_targets(module)
        kind = RehearsingTrainer if isinstance(module, Rehearsing) else Trainer
        self._trainer = kind(module, settings.optimizer, settings.criterion, collective)
        self._adds_labels = False
        self._count_labels()
        buffers = self._trainer.prepare(training.types.inputs)
        self._current = tree.flatten(self._trainer.module).arrays
        self._best = {k: v.copy() for k, v in self._current.items()} if settings.patience else {}
        self._state = buffers.arrays() | {f"best/{k}": v for k, v in self._best.items()}

        def total_steps(short_rest: bool) -> int:
            steps = settings.max_epochs * batch_count(rows, settings.batch_size, short_rest)
            return min(steps, settings.max_steps or steps)

        self._checkpoint = None
        self._position = Position()
        if settings.checkpoint_dir is not None:
            self._checkpoint = Checkpoint(
                module, settings, data.tolist(), collective, shares_checkpoint_dir, checkpoint_files
            )
            self._position = self._checkpoint.restore(self._state, total_steps)
        short_rest = self._position.short_rest
        self._order = RowOrder(training.virtual_sizes, collective, settings.batch_size, short_rest)
        self._total = total_steps(short_rest)
        self._trainer.steps = self._position.step
        self._trainer.lengths = (self._total, self._order.batch_count)

    def _sized(self, module: Module) -> Module:
        """`module`, or a copy in which the sizes given as None suit the data of all workers."""
        if not type_inference.unsized_layers(module):
            return module
        counts = np.maximum(self._training.id_counts, self._validation.id_counts)
        types = with_id_counts(
            self._training.types.inputs, self._collective.combined(counts, np.maximum)
        )
        type_inference.sized(copy := module.clone(), types, self._settings.seed)
        return copy

    def _count_labels(self) -> None:
        """Give a table's encoder the label statistics of the training rows.

        An update adds them only afterwards, and so trains on its rows as unseen ones. But if the
        old rows are among them, it counts anew and needs no echoes.
        """
        net = self._trainer.module
        for layer in net.modules().values():
            if isinstance(layer, CodeEncoder) and layer.statistics and not layer.statistics.frozen:
                scan = partial(self._labelled_codes, layer)
                if isinstance(net, Rehearsing):
                    self._adds_labels = not layer.statistics.has_counted(scan, self._collective)
                    if self._adds_labels:
                        return
                    net.share = 1.0
                layer.statistics.count(scan, self._collective)

    def _labelled_codes(self, encoder: CodeEncoder) -> Iterator[tuple[Array, Array]]:
        shard = self._training
        step = min(_COUNTED_BYTES // shard.mean_row_bytes + 1, _COUNTED_ROWS)
        for start in range(0, len(shard), step):
            rows = shard.take(np.arange(start, min(start + step, len(shard))))
            codes, counts = encoder.fixed_codes(rows.x), rows.weights > 0
            # An appended slot has learned its whole effect, which would count twice.
            if self._adds_labels:
                counts &= ~encoder.has_appended_slot(codes)
            yield codes[counts], rows.target[counts]

    def _check_targets(self, module: Module) -> None:
        output = empty_output(module, self._training.types.inputs)
        for store in (self._training, self._validation):
            for target in store.targets():
                try:
                    self._settings.criterion.check_targets(output, target)
                except DataError as error:
                    raise TargetError(str(error)) from None

    def run(self) -> FitResult:
        position, patience = self._position, self._settings.patience
        while position.step < self._total and not (patience and position.stale_epochs >= patience):
            self._run_epoch()
        self._check_finite()
        epoch, done = divmod(position.step, self._order.batch_count)
        if done:
            # An epoch that max_steps cut short counts in the result but not in the checkpoint, so
            # that a longer fit can go on from there as if it had never stopped.
            self._report(self._close_epoch(epoch))
        if position.best_loss is not None:
            _copy(self._best, self._current)
        level(self._trainer.module, self.criterion, self._training, self._collective)
        module = self._trainer.module.clone()
        if self._adds_labels:
            encoder = next(m for m in module.modules().values() if isinstance(m, CodeEncoder))
            assert encoder.statistics is not None
            encoder.statistics.add(partial(self._labelled_codes, encoder), self._collective)
        if self._settings.precise_statistics and statistics.fitted_layers(module):
            module = statistics.fit_by_depth(module, self._scan_moments, ddof=1)
        if isinstance(self.criterion, Quantiles) and self._validates:
            batch_size = self._settings.batch_size
            self.criterion = calibrated(
                self.criterion, module, self._validation, batch_size, self._collective
            )
        return FitResult(module.evaluate(), position.history)

    def _run_epoch(self) -> None:
        settings, position, order = self._settings, self._position, self._order
        epoch, done = divmod(position.step, order.batch_count)
        if not done:
            position.epoch_loss = position.epoch_weight = position.epoch_seconds = 0.0
            position.epoch_rows = 0
        started = time.perf_counter() - position.epoch_seconds
        reported = 0.0
        batches = order.batches(settings.seed, epoch, done)
        for index, batch in enumerate(gathered(batches, self._training), done + 1):
            loss, weight = self._trainer.run_step(batch)
            position.step += 1
            position.epoch_loss += loss
            position.epoch_weight += weight
            position.epoch_rows = order.rows_before(index)
            position.epoch_seconds = time.perf_counter() - started
            if index == order.batch_count:
                break
            if position.step == self._total:
                self._save()
                return
            if settings.checkpoint_interval and position.step % settings.checkpoint_interval == 0:
                self._save()
            if position.epoch_seconds - reported > _SECONDS_BETWEEN_REPORTS:
                reported = position.epoch_seconds
                self._report(self._summary(epoch) | {MID_EPOCH: 1})
        record = self._close_epoch(epoch)
        self._save()
        self._report(record)

    def _close_epoch(self, epoch: int) -> dict[str, float]:
        """Validate, and record the epoch. A checkpoint of format 1 may hold part of it already."""
        record = self._summary(epoch) | self._validate()
        self._position.history[epoch:] = [record]
        if self._settings.patience:
            self._track_best(record["validation_loss"])
        return record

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
        net, criterion = self._trainer.module, self._settings.criterion
        weigh_members(net, criterion, self._validation, self._settings.batch_size, self._collective)
        predict = net.compile()
        shard_count = len(self._validation.virtual_sizes)
        # For each virtual shard: the loss, and the weights of all, classified and right rows.
        totals = np.zeros((shard_count, 4))
        for shard, (x, target, weights) in self._validation.scan(self._settings.batch_size):
            output = predict(x)
            terms = np.zeros((len(weights), 4))
            terms[:, 0], terms[:, 1] = criterion.apply(output, target)[0] * weights, weights
            probabilities = criterion.probabilities(output)
            if probabilities is not None and probabilities.ndim == 2:
                right = probabilities.argmax(axis=1) == target.reshape(-1).round()
                terms[:, 2], terms[:, 3] = weights, right * weights
            totals[shard] += kernels.active().sum_rows(terms, None)
        self._collective.all_reduce(totals.reshape(-1))  # Only a shard's owner adds more than 0.
        loss, weight, classified, right_weight = kernels.active().sum_rows(totals, None).tolist()
        if not np.isfinite(loss):
            raise self._diverged(f"the validation loss became {loss}")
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
        """Runs before each save, so that diverged weights never replace a good checkpoint."""
        for path, array in self._current.items():
            if not np.isfinite(array).all():
                raise self._diverged(f"{path} became NaN or infinite")

    def _diverged(self, problem: str) -> TrainingError:
        rate = self._settings.optimizer.lr
        return TrainingError(
            f"{problem} at step {self._position.step}; try a learning rate below {rate:g}"
        )

    def _scan_moments(self, module: Module, pending: list[str]) -> statistics.LayerMoments:
        batches = (rows.x for _, rows in self._training.scan(self._settings.batch_size))
        local = statistics.observe(module, pending, batches)
        total: statistics.LayerMoments = {}
        for path, layer in statistics.fitted_layers(module).items():
            reached = np.array([path in local], np.int64)
            self._collective.all_reduce(reached)
            if reached[0]:
                mine = local[path] if path in local else ExactMoments.empty(layer.num_features)
                packed = self._collective.combined(np.frombuffer(mine.pack(), np.uint8), _merged)
                total[path] = ExactMoments.unpack(packed.tobytes())
        return total


def _merged(left: Array, right: Array) -> Array:
    both = ExactMoments.unpack(left.tobytes()).merge(ExactMoments.unpack(right.tobytes()))
    return np.frombuffer(both.pack(), np.uint8)


def _copy(source: dict[str, Array], target: dict[str, Array]) -> None:
    for name, array in source.items():
        target[name][...] = array
