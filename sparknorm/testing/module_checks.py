"""The contract that every module keeps, as functions of a module and a sample input."""

import json
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from sparknorm.arrays import Array
from sparknorm.collective import ALONE, Collective, run_on_threads
from sparknorm.core import tree
from sparknorm.core.context import Context, InferenceContext, Value, arrays_in, map_arrays
from sparknorm.core.inference import require_sizes
from sparknorm.core.model_file import load
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import output_types, wanted_types
from sparknorm.kernels import engine
from sparknorm.testing.same_bits import SAME_BITS_CHECKS

ModuleCheck = Callable[[Module, Value], None]


def check_module(
    module: Module, x: Value, *, differentiable: bool = True, same_bits: bool = False
) -> None:
    """Run every check on copies of `module`, and raise AssertionError at the first that fails.

    `x` is a small batch of at least three rows, or a tuple of them, clear of the layer's kinks.

    With `same_bits` it also checks, by equality, that a row's output ignores its neighbours and
    that training ignores the number of workers.
    """
    for layer in module.modules().values():
        require_sizes(layer)
    for name, check in (MODULE_CHECKS | (SAME_BITS_CHECKS if same_bits else {})).items():
        if differentiable or name not in ("gradients", "accumulation", "shards", "training_bits"):
            try:
                check(module.clone(), _typed(module, x))
            except AssertionError as error:
                raise AssertionError(f"{module.label} fails the check {name!r}: {error}") from error


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _typed(module: Module, x: Value) -> Value:
    """Each batch in the kind of values that the module takes there."""
    wanted = iter(arrays_in(wanted_types(trace(module, x))))
    return map_arrays(lambda values: next(wanted).batch(values), x)


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def _cast(x: Value, dtype: type) -> Value:
    return map_arrays(lambda array: np.array(array, dtype if _is_float(array) else None), x)


def _rows(x: Value, rows: slice) -> Value:
    return map_arrays(lambda array: array[rows], x)


def _random_like(x: Value, seed: int = 0) -> Value:
    rng = np.random.default_rng(seed)
    return map_arrays(lambda array: rng.standard_normal(array.shape).astype(array.dtype), x)


def _assert_close(actual: Value, expected: Value, tolerance: float) -> None:
    for got, wanted in zip(arrays_in(actual), arrays_in(expected), strict=True):
        _require(got.shape == wanted.shape, f"shape {got.shape} should be {wanted.shape}")
        assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def _context(x: Value, collective: Collective = ALONE, first_row: int = 0) -> Context:
    """Fixed keys give dropout the same mask on every call."""
    return Context(
        collective, np.arange(len(arrays_in(x)[0]), dtype=np.uint64) + np.uint64(first_row)
    )


def _gradients(module: Module, x: Value) -> None:
    """The backward pass matches central differences, in training and in evaluation."""
    module, x = module.astype(np.float64), _cast(x, np.float64)
    for switch in (module.training, module.evaluate):
        switch().zero_grad()
        y, pullback = _context(x).call(module, x)
        g = _random_like(y)
        exact = [*arrays_in(pullback(g)), *module.gradients().values()]
        varied = [*(("the input", part) for part in arrays_in(x)), *module.parameters().items()]
        for (name, values), gradient in zip(varied, exact, strict=True):
            subject = f"the gradient of {name}"
            _require(gradient.shape == values.shape, f"{subject} has shape {gradient.shape}")
            for seed in range(3 if _is_float(values) else 0):
                direction = _random_like(values, seed + 1)
                up, down = (_moved_loss(module, x, g, values, direction * h) for h in (1e-6, -1e-6))
                slope, difference = (gradient * direction).sum(), (up - down) / 2e-6
                assert_allclose(slope, difference, rtol=1e-5, atol=1e-6, err_msg=subject)


def _moved_loss(module: Module, x: Value, g: Value, values: Array, move: Array) -> float:
    before = values.copy()
    values += move
    y = _context(x).call(module, x)[0]
    loss = sum(float((a * b).sum()) for a, b in zip(arrays_in(y), arrays_in(g), strict=True))
    values[...] = before
    return loss


def _accumulation(module: Module, x: Value) -> None:
    """Gradients add up until `zero_grad`, and a frozen module gathers none."""
    module, x = module.astype(np.float64), map_arrays(_read_only, _cast(x, np.float64))
    g = map_arrays(_read_only, _random_like(module.forward(x)))
    module.backward(x, g)
    doubled = {name: 2 * gradient for name, gradient in module.gradients().items()}
    module.backward(x, g)
    _assert_close(module.clear_state().gradients(), doubled, 1e-12)
    before = module.zero_grad().freeze().clone()
    module.forward(x)
    module.backward(x, g)
    _require(not any(g.any() for g in module.gradients().values()), "frozen, it has gradients")
    _require(module == before, "frozen, it changed")


def _shards(module: Module, x: Value) -> None:
    """Shards of 0, 1 and the remaining rows give the whole batch's outputs and gradients."""
    module, x = module.astype(np.float64).training(), _cast(x, np.float64)
    g = _random_like(module.clone().forward(x))

    def run(rows: slice, collective: Collective) -> tuple[Module, Value, Value]:
        copy, part = module.clone(), _rows(x, rows)
        ctx = _context(part, collective, rows.start)
        y, pullback = ctx.call(copy, part)
        ctx.commit()
        return copy, y, pullback(_rows(g, rows))

    whole, y, dx = run(slice(0, None), ALONE)
    cuts = [slice(0, 0), slice(0, 1), slice(1, None)]
    results = run_on_threads(3, lambda collective: run(cuts[collective.rank], collective))
    for rows, (copy, y_part, dx_part) in zip(cuts, results, strict=True):
        _assert_close(y_part, _rows(y, rows), 1e-10)
        _assert_close(dx_part, _rows(dx, rows), 1e-10)
        _assert_close(tree.flatten(copy).arrays, tree.flatten(whole).arrays, 1e-10)
    summed = {name: sum(r[0].gradients()[name] for r in results) for name in whole.gradients()}
    _assert_close(summed, whole.gradients(), 1e-10)


def _round_trips(module: Module, x: Value) -> None:
    """Cloning, pickling and saving give an equal, independent module without its caches."""
    size = len(pickle.dumps(module))
    module.forward(_cast(x, np.float32))
    _require(len(pickle.dumps(module)) == size, "its pickle holds cached activations")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.safetensors")
        module.evaluate().save(path)
        copies = [module.clone(), pickle.loads(pickle.dumps(module)), load(path)]
    for copy in copies:
        _require(copy == module and hash(copy) == hash(module), "a copy is not equal")
        _require(copy.fingerprint() == module.fingerprint(), "a copy has another fingerprint")
        _require(repr(copy) == repr(module), "a copy has another repr")
        _require(copy.output is None and not copy.is_training, "a copy is in another state")
        _assert_close(copy.predict(x), module.predict(x), 0)
        for name, array in tree.flatten(copy).arrays.items():
            shared = np.shares_memory(array, tree.flatten(module).arrays[name])
            _require(array.flags.writeable and not shared, f"a copy does not own {name}")
    _require(json.loads(json.dumps(module.describe(), allow_nan=False)), "describe is empty")
    _require(module.clear_state().output is None, "clear_state keeps the output")


def _equality(module: Module, x: Value) -> None:
    """`==` sees names and arrays but not modes. `hash` sees none of them."""
    _require(module.clone().evaluate().freeze() == module, "the mode counts")
    renamed = module.clone()
    renamed.name = f"not {module.name}"
    _require(renamed != module and hash(renamed) == hash(module), "the name is misjudged")
    for name in tree.flatten(module).arrays:
        changed = module.clone()
        tree.flatten(changed).arrays[name].flat[0] = np.nan
        _require(changed != module and hash(changed) == hash(module), f"{name} is misjudged")
        _require(changed == changed.clone(), "with a NaN it does not equal its clone")


def _read_only(array: Array) -> Array:
    array = array.copy(order="K")
    array.flags.writeable = False
    return array


def _layouts(module: Module, x: Value) -> None:
    """Read-only, strided, Fortran and channels-last inputs give one result, and stay intact."""
    module, x = module.evaluate(), _cast(x, np.float64)
    expected = module.predict(x)
    layouts: list[Callable[[Array], Array]] = [
        _read_only,
        lambda a: np.asfortranarray(a.copy()),
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: np.moveaxis(
            np.moveaxis(a, min(1, a.ndim - 1), -1).copy(), -1, min(1, a.ndim - 1)
        ),
    ]
    for layout in layouts:
        given = map_arrays(layout, x)
        _assert_close(module.predict(given), expected, 1e-12)
        for after, before in zip(arrays_in(given), arrays_in(x), strict=True):
            assert_array_equal(after, before, "predict wrote to its input")
        _assert_close(module.forward(given), module.forward(_cast(x, np.float64)), 1e-12)


def _float_types(module: Module, x: Value) -> None:
    """Either float type of input keeps its type, with parameters of either."""
    expected = module.astype(np.float64).predict(_cast(x, np.float64))
    for copy in (module.astype(np.float32), module.astype(np.float64)):
        for dtype in (np.float32, np.float64):
            predicted = copy.predict(_cast(x, dtype))
            _assert_close(predicted, expected, 1e-4)
            outputs = arrays_in(predicted) + arrays_in(copy.clone().forward(_cast(x, dtype)))
            for array in outputs if all(map(_is_float, arrays_in(x))) else ():
                _require(array.dtype == dtype, f"{np.dtype(dtype)} became {array.dtype}")


def _rows_are_independent(module: Module, x: Value) -> None:
    """Any subset of rows, an empty one too, predicts as it does within the batch."""
    x = _cast(x, np.float64)
    before, whole = module.clone(), module.predict(x)
    for rows in (slice(0, 0), slice(0, 1), slice(1, None)):
        _assert_close(module.predict(_rows(x, rows)), _rows(whole, rows), 1e-10)
    _require(module == before and module.output is None, "predict changed the module")


def _types(module: Module, x: Value) -> None:
    """The types that the layers declare are those that they give."""
    inputs = map_arrays(TensorType.of, x)
    declared = output_types(trace(module, inputs), inputs)
    for kind, y in zip(arrays_in(declared), arrays_in(module.predict(x)), strict=True):
        _require(kind.varies or kind == TensorType.of(y), f"it declares {kind}, not {y.shape[1:]}")


def _engines(module: Module, x: Value) -> None:
    """The compiled kernels, the reference kernels and the fused plan agree."""
    x = _cast(x, np.float64)
    if all(part.dtype.kind != "f" for part in arrays_in(x)):  # Then the weights decide the type.
        module = module.clone().astype(np.float64)
    results = []
    for name in ("numpy", "auto"):
        with engine(name):
            results.append((_context(x).call(module.clone(), x)[0], module.predict(x)))
    _assert_close(results[0][0], results[1][0], 1e-10)
    _assert_close(results[0][1], results[1][1], 1e-10)
    _assert_close(results[0][1], InferenceContext().call(module, x)[0], 1e-10)


MODULE_CHECKS: dict[str, ModuleCheck] = {
    "gradients": _gradients,
    "accumulation": _accumulation,
    "shards": _shards,
    "round_trips": _round_trips,
    "equality": _equality,
    "layouts": _layouts,
    "float_types": _float_types,
    "independent_rows": _rows_are_independent,
    "engines": _engines,
    "types": _types,
}
