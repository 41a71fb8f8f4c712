"""One task of a fit: read the shard, meet the others, train, and let rank 0 return the model."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparknorm import kernels
from sparknorm.collective import ALONE, Collective
from sparknorm.core.module import Module, to_bytes
from sparknorm.errors import DataError
from sparknorm.optim.loop import Fit, FitResult
from sparknorm.optim.settings import FitSettings
from sparknorm.optim.shard import Rows, RowShapes, Shard
from sparknorm.optim.trainer import training_dtype
from sparknorm.spark.reader import ColumnSpec, Reader
from sparknorm.spark.scoring import column_in_shape_errors
from sparknorm.spark.training.meeting import Network, meeting, reportable
from sparknorm.spark.training.progress import reporting

RESULT_SCHEMA = "part int, content binary"
_CHUNK_BYTES = 16 << 20


@dataclass
class TrainingJob:
    """The function that each task runs over its Arrow batches.

    Those have the columns x, target, weight, validation and hash, and come in hash order.
    """

    module: Module
    settings: FitSettings
    features: ColumnSpec
    target: ColumnSpec
    weight: ColumnSpec
    workers: int
    network: Network
    memory_budget: int
    engine: str
    progress_endpoint: str | None = None

    def __call__(self, batches: Iterator[Any]) -> Iterator[Any]:
        with kernels.engine(self.engine):
            if self.workers > 1:
                with meeting(self.network) as join:
                    result = self._train(batches, join)
            else:
                try:
                    result = self._train(batches, lambda: ALONE)
                except Exception as error:
                    raise reportable(error, 0) from error
        if result is not None:
            # Part 0 is the history, and the rest the model file.
            model = to_bytes(result.module)
            chunks = (model[at : at + _CHUNK_BYTES] for at in range(0, len(model), _CHUNK_BYTES))
            for part, content in enumerate([json.dumps(result.history).encode(), *chunks]):
                yield pa.record_batch(
                    [pa.array([part], pa.int32()), pa.array([content])], ["part", "content"]
                )

    def _train(self, batches: Iterator[Any], join: Callable[[], Collective]) -> FitResult | None:
        with ExitStack() as stack:
            shards: list[Shard] = []
            shapes = None
            for rows, held_out, hashes in self._read(batches):
                if shapes is None:
                    shapes = RowShapes(rows.x.dtype, rows.x.shape[1:], rows.target.shape[1:])
                    shards = self._shards(shapes, stack)
                for shard, chosen in zip(shards, (~held_out, held_out), strict=True):
                    shard.append(Rows(*(array[chosen] for array in rows)), hashes[chosen])
            collective = join()
            shapes = self._common_shapes(shapes, collective)
            training, validation = shards or self._shards(shapes, stack)
            endpoint = self.progress_endpoint if collective.rank == 0 else None
            report = stack.enter_context(reporting(self.network.credentials, endpoint))
            result = Fit(self.module, self.settings, training, validation, collective, report).run()
            return result if collective.rank == 0 else None

    def _shards(self, shapes: RowShapes, stack: ExitStack) -> list[Shard]:
        folder = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None
        # Validation rows are read once an epoch and in order, so they suffer least on disk.
        budgets = self.memory_budget * 7 // 8, self.memory_budget // 8
        return [stack.enter_context(closing(Shard(shapes, budget, folder))) for budget in budgets]

    def _read(self, batches: Iterable[Any]) -> Iterator[tuple[Rows, Any, Any]]:
        features, targets, weights = Reader(self.features), Reader(self.target), Reader(self.weight)
        empty_output = None
        for batch in batches:
            start = 0
            for x, x_valid in features.tiles(batch.column("x")):
                tile = batch.slice(start, len(x_valid))
                start += len(x_valid)
                target, weight = (
                    targets.read(tile.column("target")),
                    weights.read(tile.column("weight")),
                )
                valid = x_valid & target.valid & weight.valid
                if not valid.any():
                    continue
                rows = Rows(
                    x[valid[x_valid]],
                    target.x[valid[target.valid]],
                    weight.x[valid[weight.valid], 0],
                )
                if (rows.weights < 0).any():
                    raise DataError(f"{self.weight.label} holds a negative weight")
                if empty_output is None:
                    with column_in_shape_errors(self.features):
                        empty_output = self.module.predict(x[:0])
                try:
                    self.settings.criterion.check_targets(empty_output, rows.target)
                except DataError as error:
                    raise DataError(f"{self.target.label}: {error}") from None
                held_out = tile.column("validation").to_numpy(zero_copy_only=False)
                yield rows, held_out[valid], tile.column("hash").to_numpy()[valid]

    def _common_shapes(self, mine: RowShapes | None, collective: Collective) -> RowShapes:
        """Agree with the other workers on the shapes of a row, since this one may have no rows."""
        told = json.dumps(mine[1:]).encode() if mine else b""
        heard = {part.tobytes() for part in collective.all_gather(np.frombuffer(told, np.uint8))}
        shapes = [json.loads(text) for text in sorted(heard) if text]
        if not shapes:
            raise DataError(f"{self.features.label} has no valid rows to train on")
        if len(shapes) > 1:
            raise DataError(
                f"{self.features.label} and {self.target.label} have rows of different shapes: "
                f"{shapes[0]} and {shapes[1]}"
            )
        return RowShapes(training_dtype(self.module), *map(tuple, shapes[0]))
