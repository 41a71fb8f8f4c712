"""The plan of a table's net for a single row of codes."""

from dataclasses import replace
from operator import is_
from typing import cast

import numpy as np

from sparknorm import nn
from sparknorm.core.fields import ARRAYS, Kind, arrays_of, field_values
from sparknorm.core.graph import Operation
from sparknorm.core.inference import plan_of
from sparknorm.core.layer import Layer
from sparknorm.core.tracing import trace
from sparknorm.models.serving.stand_ins import RowMean, RowPointwise, RowProducts
from sparknorm.nn.tables.codings import Bag, Categories
from sparknorm.nn.tables.label_statistics import LabelStatistics
from sparknorm.nn.tables.module_coding import ModuleCoding
from sparknorm.plan import Plan, Pointwise


def row_plan(net: nn.Module, encoder: nn.TableEncoder) -> Plan:
    """From the packed codes of one row to the net's output."""

    def for_one_row(op: Operation) -> Operation:
        if op.module is encoder:
            return op._replace(module=encoder.split()[1])
        if type(op.module) is nn.EnsembleLinear:
            return op._replace(module=cast(Layer, RowProducts(op.module)))
        if type(op.module) is nn.EnsembleMean:
            return op._replace(module=cast(Layer, RowMean(op.module)))
        return op

    graph = trace(net)
    plan = plan_of(replace(graph, operations=list(map(for_one_row, graph.operations))))
    for slot, instruction in plan.instructions.items():
        if isinstance(instruction.run, Pointwise) and instruction.run.norm is None:
            plan.instructions[slot] = instruction._replace(run=RowPointwise(instruction.run))
    return plan


class NetSnapshot:
    """Notices any change to a net after which its `row_plan` and its coder would be stale."""

    def __init__(self, net: nn.Module) -> None:
        layers = list(net.modules().values())
        # A column's module is asked anew for each row.
        inner = (
            c.module.modules().values() for c in layers if isinstance(c, ModuleCoding) and c.module
        )
        skipped = {id(layer) for modules in inner for layer in modules}
        layers = [layer for layer in layers if id(layer) not in skipped]
        kinds = (Kind.CONFIG, Kind.CHILD, Kind.CHILDREN, *ARRAYS)
        fields = [(vars(m), *field) for m in layers for field in field_values(m, *kinds).items()]
        self._owners, self._names, self._values = zip(*fields, strict=True)
        # The arrays of these are read anew for each row, or else are hashes, which nobody edits.
        unwatched = nn.TableEncoder | nn.EnsembleLinear | LabelStatistics | Categories | Bag
        watched = (layer for layer in layers if not isinstance(layer, unwatched))
        self._arrays = [array for layer in watched for array in arrays_of(layer, *ARRAYS).values()]
        self._contents = self._read()

    def _read(self) -> list[bytes]:
        return list(map(np.ndarray.tobytes, self._arrays))

    def still_holds(self) -> bool:
        present = map(dict.get, self._owners, self._names)
        return all(map(is_, present, self._values)) and self._read() == self._contents
