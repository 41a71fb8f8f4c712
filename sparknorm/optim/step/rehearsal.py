"""Training a table's net on new rows, while made-up rows hold it to what it knew.

Each row of a batch is followed by its *echoes*: copies in which some columns, and every new
category, have values like those of the old rows. For these the net must give what it gave before.
The echoes weigh as much as the old rows would, so the result is near that of a fit on all rows.
"""

from collections.abc import Callable

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core import checks
from sparknorm.core.context import InferenceContext, Runnable, Value
from sparknorm.core.fields import buffer, config
from sparknorm.hashing import GOLDEN_GAMMA, derive_keys, mix
from sparknorm.nn.tables.coder import Codes, Layout
from sparknorm.optim.step.buffers import FlatBuffers
from sparknorm.optim.step.graph_step import GradientPass, StepInput
from sparknorm.optim.step.trainer import Trainer
from sparknorm.optim.step.training_graph import training_graph

# The weights of a new category begin at nothing and may have far to go, so they learn at this rate.
_RATE_OF_NEW = 0.02
# Like a weight decay, but towards the old weights. It holds what no echo reaches.
_PULL = 15.0
# The gradients of these losses at two outputs differ by the same, whatever the label.
_MATCHING_LOSSES = (nn.CrossEntropy, nn.BinaryCrossEntropy, nn.MSE, nn.Poisson)


class Rehearsing(nn.Sequential):
    """A net that a fit trains with echoes. It begins with an encoder and a linear layer."""

    # The new rows' share of all rows.
    share: float = config(checks.number(0, 1), default=1.0, init=False)
    echoes: int = config(checks.integer(1), default=1, init=False)
    # The fixed codes of the old encoder's `background`.
    stand_ins: Array = buffer(default=None)
    # The `slot_ends` of the encoder before it grew, and the fields of `Grown`.
    slot_ends: Array = buffer(default=None)
    new_rows: Array = buffer(default=None)
    new_features: Array = buffer(default=None)

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)


class RehearsingTrainer(Trainer):
    """The trainer of a `Rehearsing` net, which is the old net until the first step."""

    def prepare(self, input_types: Value) -> FlatBuffers:
        buffers, net = super().prepare(input_types), self.module
        assert isinstance(net, Rehearsing)
        self._gradient_pass = _EchoPass(
            net, input_types, self._criterion, buffers, self._collective
        )
        self._weights, self._old_weights = buffers.weights, buffers.weights.copy()
        encoder, reader, features = net[0], net[1], net.new_features.astype(np.int64)
        slowed = encoder.multipliers.get("weight", (1, 1))[0] or 1
        # The weights of new values: an array, its rows, and how much longer their steps are.
        gain = _RATE_OF_NEW / (self._optimizer.lr or 1)
        self._new = [(encoder.weight, net.new_rows.astype(np.int64), gain / slowed)]
        if isinstance(reader, nn.Linear):
            self._new.append((reader.weight.T, features, gain))
        elif len(features):
            self._new.append((reader.shared_weight, features - sum(reader.own), gain))
        return buffers

    def run_step(self, batch: StepInput) -> tuple[float, float]:
        pull = min(self.learning_rate * _PULL, 1)
        before = [weight[places] for weight, places, _ in self._new]
        totals = super().run_step(batch)
        after = [weight[places] for weight, places, _ in self._new]
        self._weights -= pull * (self._weights - self._old_weights)
        for (weight, places, gain), old, new in zip(self._new, before, after, strict=True):
            weight[places] = old + gain * (new - old)
        return totals


class _WithDropout(InferenceContext):
    """Drops what the step drops, so that an unchanged net gets no gradient from its echoes."""

    def is_training(self, module: Runnable) -> bool:
        return True


class _EchoPass(GradientPass):
    def __init__(
        self,
        net: Rehearsing,
        input_types: Value,
        criterion: nn.Criterion,
        buffers: FlatBuffers,
        collective: Collective,
    ) -> None:
        super().__init__(training_graph(net, input_types), criterion, buffers, collective)
        self._old = net.clone()
        self._old_graph = training_graph(self._old, input_types)
        self._layout = Layout(net[0].codings)
        self._is_old_row = ~np.isin(np.arange(self._layout.table_rows), net.new_rows)

    def __call__(self, batch: StepInput) -> Callable[[], None]:
        assert batch.row_keys is not None
        times = 1 + self._old.echoes
        keys = np.column_stack([derive_keys(batch.row_keys, i) for i in range(times)]).reshape(-1)
        is_echo = np.arange(len(keys)) % times > 0
        x = self._echoed(np.repeat(batch.x, times, axis=0), keys, is_echo)
        ctx = _WithDropout(row_keys=keys[is_echo])
        self._old_output = self._old_graph.apply(x[is_echo], ctx)[0]
        return super().__call__(batch.repeated(times)._replace(x=x, row_keys=keys))

    def _echoed(self, x: Array, keys: Array, is_echo: Array) -> Array:
        layout, stand_ins = self._layout, self._old.stand_ins
        fixed, pairs = layout.unpacked(x)
        draws = mix(keys[:, None] + (layout.first_codes + 1).astype(np.uint64) * GOLDEN_GAMMA)
        places = (draws % np.uint64(len(stand_ins))).astype(np.int64)
        drawn = np.take_along_axis(stand_ins, places, axis=0)
        # Some echoes keep their whole row, which holds the net where it learns. Others keep none.
        is_drawn = _fractions(draws) < 1.25 * _fractions(keys)[:, None] - 0.125
        is_drawn |= (fixed >= self._old.slot_ends)[:, layout.first_codes]
        is_drawn &= ~np.isin(layout.first_codes, layout.bags)
        fixed = np.where(is_drawn & is_echo[:, None], drawn, fixed)
        # An echo keeps the bags of its row, but a new word weighs nothing there.
        counts = fixed[:, layout.bags].astype(np.int64).reshape(-1)
        firsts = np.repeat(np.tile(layout.first_bag_rows, len(fixed)), counts)
        of_echo = np.repeat(np.repeat(is_echo, len(layout.bags)), counts)
        is_kept = self._is_old_row[firsts + pairs[:, 0].astype(np.int64)] | ~of_echo
        pairs = np.column_stack([pairs[:, 0], pairs[:, 1] * is_kept])
        return layout.packed(Codes(fixed.astype(pairs.dtype), pairs))

    def _loss(self, output: Value, batch: StepInput) -> tuple[Array, Value]:
        """Only the new rows count in the loss that is reported."""
        assert batch.weights is not None
        assert batch.row_keys is not None
        share, echoes = self._old.share, self._old.echoes
        is_echo = np.arange(len(output)) // self._members % (1 + echoes) > 0
        totals, gradient = super()._loss(output, batch._replace(weights=batch.weights * ~is_echo))
        keys = np.repeat(batch.row_keys, self._members)[is_echo]
        slopes = self._slopes(output[is_echo], batch.target[is_echo], keys)
        gradient *= share
        gradient[is_echo] = (slopes.T * (batch.weights[is_echo] * ((1 - share) / echoes))).T
        return totals, gradient

    def _slopes(self, output: Array, target: Array, keys: Array) -> Array:
        """The gradient that draws the output back as hard as an old row's loss would."""
        criterion, old = self._criterion, self._old_output
        if isinstance(criterion, nn.Quantiles):  # A label is drawn from the old net's range.
            values = criterion.criterion.estimates(old)
            noise = _fractions(derive_keys(keys, 0)) - _fractions(derive_keys(keys, 1))
            target = (values[:, 0] + np.ptp(values, axis=1) * noise)[:, None]
        elif not isinstance(criterion, _MATCHING_LOSSES):
            return np.asarray(2 * (output - old))
        return np.asarray(criterion.apply(output, target)[1] - criterion.apply(old, target)[1])


def _fractions(keys: Array) -> Array:
    return np.asarray((keys >> np.uint64(32)) / 2.0**32)
