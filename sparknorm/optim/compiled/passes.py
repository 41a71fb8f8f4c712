"""The forward and the backward program of a chain of layers."""

from collections.abc import Sequence

from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.module import Module
from sparknorm.optim.buffers import FlatBuffers
from sparknorm.optim.compiled.layers import Builder, UnsuitedError, append_layer
from sparknorm.optim.compiled.workspace import Workspace


class Passes:
    """Built for batches like `x`, and for the layers' fields as they are now.

    Unless they `suit_the_layers`, the plain path must run: it names a wrong width, and it spreads
    large products over threads.
    """

    def __init__(
        self,
        layers: Sequence[Module],
        buffers: FlatBuffers,
        collective: Collective,
        x: Array,
        edges: Array | None,
        wants_gradient: bool,
    ) -> None:
        self._space = Workspace(x.dtype, len(x), edges)
        self._form = x.shape[1], wants_gradient
        self._built = build = Builder(self._space, buffers, collective, len(x))
        self._input = self._output = self._space.by_row(x.shape[1])
        backwards = []
        try:
            for layer in layers:
                self._output, backward = append_layer(layer, self._output, build)
                learns = any(not owner.frozen for _, owner, _ in layer.parameter_slots())
                if wants_gradient or learns:
                    backwards.append((backward, wants_gradient))
                    wants_gradient = True
        except UnsuitedError:
            self.suit_the_layers = False
        else:
            self.suit_the_layers = True
            for backward, is_read in reversed(backwards):
                backward(is_read)

    def serve(self, x: Array, edges: Array | None, wants_gradient: bool) -> bool:
        return self._form == (x.shape[1], wants_gradient) and self._space.holds(len(x), edges)

    def apply(self, x: Array, edges: Array | None, ctx: Context) -> tuple[Array, Pullback]:
        """As `Module.apply`. The pullback may run once, and only before the next call."""
        rows, built = len(x), self._built
        self._space.begin(rows, edges)
        given, result = self._input.array[:rows], self._output.array[:rows]
        given[...] = x
        for keys in built.row_keys:
            keys.array[:rows, 0] = ctx.row_keys(rows)
        built.forward.run(rows)
        ctx.defer(lambda: built.commit.run(0))

        def pullback(g: Array) -> Value:
            result[...] = g
            built.backward.run(rows)
            return given.copy() if self._form[1] else unread_gradient(x)

        return result.copy(), pullback
