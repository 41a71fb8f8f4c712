"""One task of a fit: read the shard, meet the others, train, and let rank 0 return the model."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.collective import ALONE, Collective
from sparknorm.core.context import arrays_in, map_arrays
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.core.tensor_file import model_bytes
from sparknorm.core.type_inference import in_form_for
from sparknorm.errors import DataError
from sparknorm.frames.reader import ColumnSpec, Reader
from sparknorm.frames.scorer import column_in_shape_errors
from sparknorm.frames.typed_readers import reader_for
from sparknorm.nn import Criterion
from sparknorm.nn.criteria.classification import criterion_for, output_meaning
from sparknorm.optim.data.hold_out import HoldOut
from sparknorm.optim.data.inputs import empty_output, training_dtype, training_inputs, trial_net
from sparknorm.optim.data.shard import Rows, RowTypes, Shard
from sparknorm.optim.data.virtual_shards import shard_count
from sparknorm.optim.fitting.loop import Fit, FitResult, TargetError
from sparknorm.optim.fitting.scales import scale_warnings
from sparknorm.optim.fitting.settings import FitSettings
from sparknorm.spark.training import checkpoint_place
from sparknorm.spark.training.driver_link import DriverContact, DriverLink, driver_link
from sparknorm.spark.training.meeting import Network, meeting, reportable

RESULT_SCHEMA = "part int, content binary"
_CHUNK_BYTES = 16 << 20
# The JVM holds a task's result several times over, so a larger model goes straight to the driver.
MOST_BYTES_IN_RESULT = 16 << 20


class FitTask(NamedTuple):
    """What to train, and how."""

    module: Module
    settings: FitSettings
    # If set, workers replace the criterion by the classifier's default for the rows they find.
    chooses_criterion: bool = False
    shares_checkpoint_dir: bool = False
    copies_together: int = 1


@dataclass
class TrainingJob:
    """The function that each task runs over its Arrow batches.

    Those have the columns x, target, weight, validation and hash, and come in hash order.
    """

    task: FitTask
    features: ColumnSpec
    target: ColumnSpec
    weight: ColumnSpec
    workers: int
    network: Network
    memory_budget: int
    engine: str
    driver: DriverContact | None = None

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with kernels.engine(self.engine):
            if self.workers > 1:
                with meeting(self.network) as join:
                    result = self._train(batches, join)
            else:
                try:
                    result = self._train(batches, lambda: ALONE)
                except Exception as error:
                    raise reportable(error, 0) from error
        for part, content in enumerate(result):
            yield pa.record_batch(
                [pa.array([part], pa.int32()), pa.array([bytes(content)])], ["part", "content"]
            )

    def _train(
        self, batches: Iterator[pa.RecordBatch], join: Callable[[], Collective]
    ) -> list[bytes | memoryview]:
        """The parts of the task's result, which only rank 0 has."""
        with ExitStack() as stack:
            module, settings, _, shared, _ = self.task
            shards: list[Shard] = []
            hold_out = HoldOut(
                settings.validation_fraction, settings.seed, self.task.copies_together
            )
            for rows, types, marked, hashes in self._read(batches):
                held_out = hold_out(hashes, marked)
                shards = shards or self._shards(types, stack)
                for shard, chosen in zip(shards, (~held_out, held_out), strict=True):
                    shard.append(rows.select(chosen), hashes[chosen])
            collective = join()
            types = self._common_types(shards[0].types if shards else None, collective)
            training, validation = shards or self._shards(types, stack)
            link = None
            if collective.rank == 0 and self.driver is not None:
                link = stack.enter_context(driver_link(self.network, self.driver))
            report = link.reporter if link else None
            files = checkpoint_place.on_worker(
                settings.checkpoint_dir, link, self.network, collective
            )
            with column_in_shape_errors(self.features):
                settings = replace(settings, criterion=self._criterion(types))
            try:
                fit = Fit(module, settings, training, validation, collective, report, shared, files)
            except TargetError as error:
                raise DataError(f"{self.target.label}: {error}") from None
            result, criterion = fit.run(), fit.criterion
            del fit  # The optimizer's state makes room for the model's file.
            if collective.rank:
                return []
            names = [part.names for part in self.features.parts or [self.features]]
            alerts = scale_warnings(
                module, settings.criterion, training, names, self.target.names[0]
            )
            return self._parts(result, criterion, alerts, link)

    def _parts(
        self, result: FitResult, criterion: Criterion, alerts: list[str], link: DriverLink | None
    ) -> list[bytes | memoryview]:
        """The history, any chosen criterion and warnings; then the model, unless `link` has it."""
        chosen = criterion.to_json() if criterion != self.task.settings.criterion else None
        notes = json.dumps([result.history, chosen, alerts]).encode()
        model = model_bytes(result.module)
        if len(model) > MOST_BYTES_IN_RESULT and link is not None and link.hand_over(model):
            return [notes]
        view = memoryview(model)
        return [notes, *(view[at : at + _CHUNK_BYTES] for at in range(0, len(view), _CHUNK_BYTES))]

    def _criterion(self, types: RowTypes) -> Criterion:
        """The criterion to train with, once the net is known to take rows of these types."""
        trial = trial_net(self.task.module, types.inputs)
        assert trial is not None
        output = empty_output(trial, types.inputs)
        if not self.task.chooses_criterion:
            return self.task.settings.criterion
        return criterion_for(output_meaning(trial, types.inputs), output)

    def _shards(self, types: RowTypes, stack: ExitStack) -> list[Shard]:
        folder = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None
        # Validation rows are read once an epoch and in order, so they suffer least on disk.
        budgets = self.memory_budget * 7 // 8, self.memory_budget // 8
        count = shard_count(self.task.settings.batch_size)
        encrypt = self.network.credentials.encrypt
        shards = (Shard(types, count, budget, folder, encrypt) for budget in budgets)
        return [stack.enter_context(closing(shard)) for shard in shards]

    def _read(
        self, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[tuple[Rows, RowTypes, Array, Array]]:
        """Runs of valid rows, each with its types, its validation marks and its hashes."""
        features = reader_for(self.features)
        targets, weights = Reader(self.target), Reader(self.weight)
        dtype = training_dtype(self.task.module)
        for batch in batches:
            start = 0
            for x, x_valid in features.tiles(batch.column("x")):
                tile = batch.slice(start, len(x_valid))
                start += len(x_valid)
                target = targets.read(tile.column("target"))
                weight = weights.read(tile.column("weight"))
                valid = x_valid & target.valid & weight.valid
                if not valid.any():
                    continue
                kept = map_arrays(itemgetter(valid[x_valid]), x)
                inputs, types = training_inputs(self.task.module, kept, dtype)
                rows = Rows(inputs, target.x[valid[target.valid]], weight.x[valid[weight.valid], 0])
                if (rows.weights < 0).any():
                    raise DataError(f"{self.weight.label} holds a negative weight")
                held_out = tile.column("validation").to_numpy(zero_copy_only=False)
                row_types = RowTypes(dtype, types, rows.target.shape[1:])
                yield rows, row_types, held_out[valid], tile.column("hash").to_numpy()[valid]

    def _common_types(self, mine: RowTypes | None, collective: Collective) -> RowTypes:
        """Agree with the other workers on the types of a row, since this one may have no rows."""
        told = b""
        if mine is not None:
            inputs = [(kind.kind, kind.shape) for kind in arrays_in(mine.inputs)]
            told = json.dumps([inputs, mine.target]).encode()
        heard = {part.tobytes() for part in collective.all_gather(np.frombuffer(told, np.uint8))}
        found = [json.loads(text) for text in sorted(heard) if text]
        if not found:
            raise DataError(f"{self.features.label} has no valid rows to train on")
        if len(found) > 1:
            first, second = ([*(shape for _, shape in x), target] for x, target in found[:2])
            raise DataError(
                f"{self.features.label} and {self.target.label} have rows of different shapes: "
                f"{first} and {second}"
            )
        types = in_form_for(self.task.module, (TensorType(*pair) for pair in found[0][0]))
        return RowTypes(training_dtype(self.task.module), types, tuple(found[0][1]))
