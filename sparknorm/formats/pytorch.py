"""PyTorch modules in memory, as modules that need no PyTorch. Needs the `torch` extra."""

import contextlib
import copy
import io
import tempfile
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.type_inference import in_form_for
from sparknorm.errors import ConfigError, FormatError, SparknormError, SparknormWarning
from sparknorm.foreign.base import imported
from sparknorm.foreign.sessions import one_line

__all__ = ["convert"]

Batch = tuple[Array, ...]

_TOLERANCE = 1e-4
_MOST_CUTS = 32


def convert(module: Any, example_input: Value, *, free_axes: Sequence[int] = ()) -> nn.Module:
    """A module that predicts what a `torch.nn.Module` gives in evaluation mode.

    It has trainable layers, with batch norm kept, if sparknorm has them all. Otherwise it is a
    Sequential of a wrapped part and the trainable layers at the end, or it is all wrapped. It has
    been compared with PyTorch on batches of two sizes. `module` stays as it was.

    Args:
        example_input: A batch: a tensor or an array, a tuple of them, or a dict of arguments.
        free_axes: Axes besides the batch whose length may vary, in each input that has them.

    Raises:
        FormatError: If PyTorch cannot export the module, or the export computes something else.
    """
    return converted(module, example_input, free_axes, splits=True)


def converted(module: Any, example: Value, free_axes: Sequence[int], *, splits: bool) -> nn.Module:
    """Without `splits`, what cannot be imported whole is taken for a transformer, and wrapped."""
    torch = imported("torch", "torch", "converting a PyTorch module")
    imported("onnx", "torch", "converting a PyTorch module")
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"expected a torch.nn.Module, got {module!r:.80}")
    parts = arrays_in(tuple(example) if isinstance(example, list) else example)
    given = tuple(torch.as_tensor(part).detach().cpu().numpy() for part in parts)
    if not given or any(part.ndim == 0 or not 0 < len(part) == len(given[0]) for part in given):
        raise ConfigError("example_input needs a batch in each input, with equally many rows")
    batches = [_resized(given, 2, (), 0), _resized(given, 3, free_axes, 1)]
    with _evaluating(module), torch.no_grad():
        call = _Call(torch, module, list(example) if isinstance(example, dict) else None)
        expected = [call.results(batch) for batch in batches]
        failures = []
        # Tracing takes a second. The newer exporter takes many, but follows more code.
        for dynamo in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.onnx")
                try:
                    call.export(batches[0], list(expected[0]), free_axes, path, dynamo)
                    net, notes = _read_with_warnings(path, batches, splits)
                    _compare(net, batches, expected)
                except Exception as error:  # An exporter fails with any type.
                    failures.append(error)
                    continue
            for note in notes:
                warnings.warn(note.message, stacklevel=3)
            return net
    reasons = "; and with dynamo: ".join(map(one_line, failures))
    raise FormatError(f"{type(module).__name__} cannot be converted: {reasons}") from failures[0]


def _resized(batch: Batch, rows: int, free_axes: Sequence[int], start: int) -> Batch:
    """Other rows from the example's values, so that ids stay valid, and twice its free lengths."""
    resized = []
    for part in batch:
        chosen = part[np.arange(start, start + rows) % len(part)]
        if part.dtype.kind == "f":  # An example of zeros would prove little.
            noise = np.random.default_rng(start).random(chosen.shape) * 0.1
            chosen = (chosen + noise * (chosen.std() or 1)).astype(part.dtype)
        elif len(part) == 1:
            chosen[1] = np.flip(chosen[1])
        for axis in free_axes:
            chosen = np.concatenate([chosen, chosen], axis) if 0 < axis < part.ndim else chosen
        resized.append(chosen)
    return tuple(resized)


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(member, member.training) for member in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for member, mode in modes:
            member.training = mode


class _Call:
    """A module called with arrays in order, whatever its arguments and results look like."""

    def __init__(self, torch: Any, module: Any, keywords: list[str] | None) -> None:
        self._torch, self._module, self._keywords = torch, module, keywords
        self._device = next(module.parameters(), torch.empty(0)).device

    def _named_results(self, *tensors: Any) -> dict[str, Any]:
        if self._keywords is None:
            y = self._module(*tensors)
        else:
            y = self._module(**dict(zip(self._keywords, tensors, strict=True)))
        if not isinstance(y, Mapping):
            listed = isinstance(y, tuple | list)
            y = {f"output_{i}": part for i, part in enumerate(y)} if listed else {"output": y}
        return {name: part for name, part in y.items() if part is not None}

    def _tensors(self, batch: Batch) -> tuple[Any, ...]:
        return tuple(self._torch.tensor(part, device=self._device) for part in batch)

    def results(self, batch: Batch) -> dict[str, Array]:
        try:
            found = self._named_results(*self._tensors(batch))
        except Exception as error:
            shapes = ", ".join(f"{part.dtype} {part.shape}" for part in batch)
            raise ConfigError(
                f"the module fails on a batch of {shapes}: {one_line(error)}"
            ) from error
        for name, part in found.items():
            if not self._torch.is_tensor(part):
                raise ConfigError(f"the module's result {name} is a {type(part).__name__}")
        return {name: part.cpu().numpy() for name, part in found.items()}

    def export(
        self, batch: Batch, outputs: list[str], free_axes: Sequence[int], path: Path, dynamo: bool
    ) -> None:
        torch, results = self._torch, self._named_results

        class Flat(torch.nn.Module):  # type: ignore[name-defined,misc]
            def forward(self, *tensors: Any) -> Any:
                return tuple(results(*tensors).values())

        flat = Flat().eval()
        flat.model = self._module
        numbered = [f"input_{i}" for i in range(len(batch))] if batch[1:] else ["input"]
        names = self._keywords or numbered
        free = [[0, *(axis for axis in free_axes if 0 < axis < part.ndim)] for part in batch]
        options: dict[str, Any]
        if dynamo:
            shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free)
            options = {"dynamic_shapes": (shapes,), "optimize": False, "verbose": False}
        else:
            labels = ({axis: f"axis_{axis}" for axis in axes} for axes in free)
            options = {"dynamic_axes": dict(zip(names, labels, strict=True))}
            options |= {"do_constant_folding": False, "opset_version": 18}
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(
                flat,
                self._tensors(batch),
                str(path),
                input_names=names,
                output_names=outputs,
                dynamo=dynamo,
                **options,
            )


def _read_with_warnings(
    path: Path, batches: list[Batch], splits: bool
) -> tuple[nn.Module, list[warnings.WarningMessage]]:
    """The warnings are held back, since this export may yet be rejected."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", SparknormWarning)
        return _read(path, batches, splits), notes


def _read(path: Path, batches: list[Batch], splits: bool) -> nn.Module:
    from onnx import TensorProto, helper

    from sparknorm.formats.onnx import first_token, reader, surgery, wrapping

    model = reader.read_model(path)
    with contextlib.suppress(FormatError):
        return reader.from_model(model, path)
    whole = copy.deepcopy(model) if splits else model  # It keeps the names of its files.
    weights = wrapping.take_weights(model, path)
    kept = [info.name for info in surgery.inputs_of(model.graph)]
    if len(kept) != len(batches[0]):
        raise FormatError("it ignores one of its inputs, so leave that out of example_input")
    if not splits:
        first_token.drop_unread_tokens(model.graph)
    cuts = surgery.bottlenecks(model.graph)[-_MOST_CUTS:] if splits else []
    if not cuts:
        return wrapping.wrapped(model, weights, examples=batches)
    with warnings.catch_warnings(action="ignore"):
        ports = wrapping.wrapped(model, weights, cuts, batches).outputs
    outputs = [info.name for info in model.graph.output]

    @cache
    def tail(place: int) -> nn.Graph | None:
        port = ports[place]
        start = helper.make_tensor_value_info(port.name, TensorProto.FLOAT, ["rows", *port.shape])
        with contextlib.suppress(SparknormError):
            return reader.from_model(surgery.part_of(whole, outputs, [start]), path)
        return None

    usable = [i for i, port in enumerate(ports) if port.dtype == "float32" and port.has_batch_axis]
    first = bisect_left(usable, True, key=lambda place: tail(place) is not None)
    layers = tail(usable[first]) if first < len(usable) else None
    if layers is None or not layers.parameters():
        return wrapping.wrapped(model, weights, examples=batches)
    return nn.Sequential(wrapping.wrapped(model, weights, [cuts[usable[first]]], batches), layers)


def _compare(net: nn.Module, batches: list[Batch], expected: list[dict[str, Array]]) -> None:
    for batch, wanted in zip(batches, expected, strict=True):
        results = arrays_in(net.predict(in_form_for(net, batch)))
        for (name, theirs), ours in zip(wanted.items(), results, strict=True):
            if ours.shape != theirs.shape:
                raise FormatError(f"{name} has shape {ours.shape}, but in PyTorch {theirs.shape}")
            ours, theirs = ours.astype(float), theirs.astype(float)
            rounding = 100 if wanted[name].dtype == np.float16 else 1
            limit = _TOLERANCE * rounding * np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-2)
            if not np.allclose(ours, theirs, rtol=0, atol=limit, equal_nan=True):
                raise FormatError(
                    f"{name} differs from PyTorch's by {np.abs(ours - theirs).max():.2g}, as it "
                    "does where a module mixes the rows of a batch, or branches on their values"
                )
