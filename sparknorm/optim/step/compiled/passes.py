"""The forward and the backward program of a chain of layers."""

from collections.abc import Sequence

from sparknorm.arrays import Array
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.module import Module
from sparknorm.optim.step.buffers import FlatBuffers
from sparknorm.optim.step.compiled.layers import ChainBuilder, UnsuitedError, append_layer
from sparknorm.optim.step.compiled.workspace import Workspace


class Passes:
    """Both passes of a chain, for batches like `x` and for the layers' fields as they are now.

    Unless they `are_compiled`, the plain path must run: it names a wrong width, and it spreads
    large products over threads.
    """

    def __init__(
        self, layers: Sequence[Module], buffers: FlatBuffers, x: Array, ctx: Context
    ) -> None:
        wants_gradient = ctx.wants_gradient(x)
        self.space = Workspace(x.dtype, len(x), ctx.shard_edges(len(x)))
        self._form = x.shape[1], wants_gradient
        self._built = build = ChainBuilder(self.space, buffers, ctx.collective, len(x))
        self._input = self.output = self.space.by_row(x.shape[1])
        self.forward, self.backward, backwards = build.forward, build.backward, []
        try:
            for layer in layers:
                self.output, backward = append_layer(layer, self.output, build)
                learns = any(not owner.frozen for _, owner, _ in layer.parameter_slots())
                if wants_gradient or learns:
                    backwards.append((backward, wants_gradient))
                    wants_gradient = True
        except UnsuitedError:
            self.are_compiled = False
        else:
            self.are_compiled = True
            for backward, is_read in reversed(backwards):
                backward(is_read)

    def accept(self, x: Array, ctx: Context) -> bool:
        has_room = self.space.holds(len(x), ctx.shard_edges(len(x)))
        return has_room and self._form == (x.shape[1], ctx.wants_gradient(x))

    def load(self, x: Array, ctx: Context) -> None:
        """Get ready for `forward`, on a batch that the passes `accept`."""
        rows = len(x)
        self.space.begin(rows, ctx.shard_edges(rows))
        self._input.array[:rows] = x
        for keys in self._built.row_keys:
            keys.array[:rows, 0] = ctx.row_keys(rows)
        ctx.defer(self._built.commit)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        """As `Module.apply`, but the pullback may run only once, and before the next call."""
        rows = len(x)
        self.load(x, ctx)
        self.forward.run(rows)

        def pullback(g: Array) -> Value:
            self.output.array[:rows] = g
            self.backward.run(rows)
            return self._input.array[:rows].copy() if self._form[1] else unread_gradient(x)

        return self.output.array[:rows].copy(), pullback
