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

# The length up to which a free axis is checked. Several axes share it, as height and width do.
LONGEST_CHECKED = 2048
_MOST_CHECKED_VALUES = 1 << 21
# As shares of the largest value. Rounding adds up along a long sequence.
_TOLERANCE, _LONG_TOLERANCE = 1e-4, 1e-3
_MOST_CUTS = 32


def convert(module: Any, example_input: Value, *, free_axes: Sequence[int] = ()) -> nn.Module:
    """A module that predicts what a `torch.nn.Module` gives in evaluation mode.

    It has trainable layers, with batch norm kept, if sparknorm has them all. Otherwise it is a
    Sequential of a wrapped part and the trainable layers at the end, or it is all wrapped. It has
    been compared with PyTorch on batches of two sizes, and on lengths from 2 to 2,048 of a free
    axis. `module` stays as it was.

    Args:
        example_input: A batch: a tensor or an array, a tuple of them, or a dict of arguments.
        free_axes: Axes besides the batch whose length may vary, in each input that has them.

    Raises:
        FormatError: If PyTorch cannot export the module, or the export computes something else.
    """
    return converted(module, example_input, free_axes, splits=True)


def converted(
    module: Any,
    example: Value,
    free_axes: Sequence[int],
    *,
    splits: bool,
    longest: int = LONGEST_CHECKED,
) -> nn.Module:
    """As `convert`.

    Args:
        splits: If False, what cannot be imported whole is taken for a transformer, and wrapped.
        longest: The length up to which a free axis is checked.
    """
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
        others = list(_other_lengths(call, given, free_axes, longest))
        expected = [call.results(batch) for batch in batches]
        # An export keeps only the branches that its example takes, and a short one may skip the
        # mask of a sliding window. Dynamo follows more code than tracing, but takes far longer.
        examples = [batches[0]]
        if others:
            examples.append(tuple(part.repeat(2, axis=0) for part in others[0][0]))
        failures = {}
        for traced, dynamo in [*((each, False) for each in examples), (examples[-1], True)]:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.onnx")
                try:
                    call.export(traced, list(expected[0]), free_axes, path, dynamo)
                    net, notes = _read_with_warnings(path, batches, splits)
                    for batch, wanted in zip(batches, expected, strict=True):
                        _compare(net, batch, wanted, _TOLERANCE)
                    for batch, wanted in reversed(others):
                        _compare(net, batch, wanted, _LONG_TOLERANCE)
                except Exception as error:  # An exporter fails with any type.
                    failures[dynamo] = error
                    continue
            for note in notes:
                warnings.warn(note.message, stacklevel=3)
            return net
    reasons = "; and with dynamo: ".join(map(one_line, failures.values()))
    raise FormatError(f"{type(module).__name__} cannot be converted: {reasons}") from failures[
        False
    ]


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


def _other_lengths(
    call: "_Call", example: Batch, free_axes: Sequence[int], longest: int
) -> Iterator[tuple[Batch, dict[str, Array]]]:
    """A row stretched to each of several lengths that the module takes, and its results.

    The longest comes first, because BigBird gives up sparse attention for good after a short one.
    """
    axes = {axis for axis in free_axes if any(0 < axis < part.ndim for part in example)}
    if not axes:
        return
    longest //= 8 ** (len(axes) - 1)
    if not call.is_on_cpu:  # A position out of range would leave a GPU unusable for this process.
        longest = min(part.shape[axis] for part in example for axis in axes if axis < part.ndim)
    halves = ((longest >> shift) - 1 for shift in range(1, longest.bit_length()))
    row = _resized(example, 2, (), 0)
    for length in [longest, *(half for half in halves if half > 2), 2]:
        batch = tuple(_stretched(part[:1], axes, length) for part in row)
        if max(part.size for part in batch) <= _MOST_CHECKED_VALUES:
            with contextlib.suppress(ConfigError):
                yield batch, call.results(batch)


def _stretched(part: Array, axes: set[int], length: int) -> Array:
    """With its values repeated or left out, so that the first and the last stay where they are."""
    for axis in axes.intersection(range(part.ndim)):
        places = np.linspace(0, part.shape[axis] - 1, length).round().astype(int)
        part = part.take(places, axis)
    return part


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
        self.is_on_cpu = self._device.type == "cpu"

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
        except SparknormError:
            raise
        except Exception as error:
            raise ConfigError(
                f"the module fails on {_described(batch)}: {one_line(error)}"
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


def _compare(net: nn.Module, batch: Batch, expected: dict[str, Array], tolerance: float) -> None:
    results = arrays_in(net.predict(in_form_for(net, batch)))
    for (name, theirs), ours in zip(expected.items(), results, strict=True):
        if ours.shape != theirs.shape:
            raise FormatError(f"{name} has shape {ours.shape}, but in PyTorch {theirs.shape}")
        rounding = 100 if theirs.dtype == np.float16 else 1
        ours, theirs = ours.astype(float), theirs.astype(float)
        limit = tolerance * rounding * np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-2)
        if not np.allclose(ours, theirs, rtol=0, atol=limit, equal_nan=True):
            raise FormatError(
                f"{name} differs from PyTorch's by {np.abs(ours - theirs).max():.2g} on "
                f"{_described(batch)}, as it does where a module mixes the rows of a batch, or "
                "branches on their values or lengths"
            )


def _described(batch: Batch) -> str:
    return "a batch of " + ", ".join(f"{part.dtype} {part.shape}" for part in batch)
