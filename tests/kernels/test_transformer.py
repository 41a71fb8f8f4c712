"""The encoder's kernels against their references. As a script, it prints an encoder's bits."""

import hashlib
import json
import platform

import numpy as np
import pytest

import sparknorm
from sparknorm import kernels, nn
from sparknorm.errors import FormatError
from sparknorm.foreign.int8 import quantize
from sparknorm.kernels import int8, transformer
from tests.kernels.test_processors import HASWELL_FEATURES, run_python

# These change only when the order of some arithmetic does, and then so do users' results.
GOLDEN = {"float32": "92bef26c28a84ed8", "int8": "82b6796abbb2c797"}


def on_both_engines(function):
    results = []
    for name in ("numba", "numpy"):
        with sparknorm.engine(name):
            results.append(function())
    return results


def test_gelu_is_close_to_the_exact_one():
    x = np.append(np.linspace(-9, 9, 20001), [-1e30, 1e30, np.nan]).astype("f4")[None]
    exact = kernels.active().gelu(x.astype("f8"))
    np.testing.assert_allclose(transformer.gelu(x), exact, rtol=1.5e-7, atol=1.5e-7)


@pytest.mark.parametrize(
    ("heads", "size", "has_bias"), [(2, 32, False), (3, 5, True), (1, 70, True)]
)
def test_attention_matches_the_reference(heads, size, has_bias, rng):
    offsets = np.cumsum([0, 1, 17, 0, 64, 300, 3])
    qkv = rng.normal(0, 2, (offsets[-1], 3 * heads * size)).astype("f4")
    bias = rng.normal(size=(599, heads)).astype("f4").T if has_bias else None
    found, wanted = on_both_engines(lambda: transformer.attend(qkv, offsets, heads, bias))
    np.testing.assert_allclose(found, wanted, atol=3e-5)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 4, 3), (1, 130, 65), (367, 384, 128)])
def test_the_int8_product_has_the_bits_of_the_reference(rows, inputs, outputs, rng):
    x, weight = (rng.normal(size=(count, inputs)).astype("f4") for count in (rows, outputs))
    x[1:2], x[2:3, 0], weight[0] = 0, 300, 0
    bias = rng.normal(size=outputs).astype("f4")
    product = int8.Int8Product(*int8.quantized_weights(weight), bias)
    found, wanted = on_both_engines(lambda: product(x))
    assert found.tobytes() == wanted.tobytes()
    errors = np.linalg.norm(found - (x @ weight.T + bias), axis=1)
    assert (errors <= 0.02 * np.linalg.norm(x @ weight.T, axis=1)).all()
    x[:1, 0] = np.nan
    assert np.isnan(product(x)[:1]).all()


def test_weights_whose_products_could_overflow_are_refused():
    with pytest.raises(FormatError, match="neighbouring"):
        int8.Int8Product(np.full((1, 128), 65, np.int8), np.ones(1, "f4"), np.zeros(1, "f4"))


def digests():
    """Of an encoder with odd sizes, whose numbers are drawn without libm."""
    rng = np.random.default_rng(0)
    blocks = [nn.EncoderBlock(72, 2, 300) for _ in range(2)]
    tables = nn.Embedding(50, 72), nn.Embedding(300, 72)
    net = nn.TransformerEncoder(*tables, blocks, relative_bias=np.zeros((32, 2), "f4"))
    for array in net.parameters().values():
        array[...] = rng.random(array.shape) - 0.5
    # This row rotates to the largest bytes throughout, and so do these weights.
    blocks[0].expand.weight[0] = blocks[0].attention_norm.bias = np.eye(1, 72)[0] * 99
    ids = [rng.integers(50, size=length) for length in (1, 7, 16, 65, 290)]
    found = {"float32": net.predict(ids)}
    for block in blocks:
        quantize(block)
    found["int8"] = net.predict(ids)
    assert np.isfinite(list(found.values())).all()
    return {name: hashlib.sha256(y.tobytes()).hexdigest()[:16] for name, y in found.items()}


def test_an_encoder_gives_the_golden_bits_on_any_number_of_threads():
    for count in (1, 3):
        with kernels.threads.threads(count):
            assert digests() == GOLDEN


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "product"),
    [
        (HASWELL_FEATURES.replace("+avx2,", ""), "plain"),
        (HASWELL_FEATURES, "avx2.pmadd"),
        (HASWELL_FEATURES + ",+avx512f,+avx512bw", "avx512.pmadd"),
        (HASWELL_FEATURES + ",+avxvnni", "vpdpbusd.256"),
    ],
    ids=["plain", "avx2", "avx512", "avxvnni"],
)
def test_other_instruction_sets_give_the_golden_bits(features, product, tmp_path):
    from numba.core.codegen import get_host_cpu_features

    own = get_host_cpu_features().split(",")
    if platform.machine() != "x86_64" or features.split(",")[-1] not in own:
        pytest.skip("this processor cannot run it")
    variables = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    done = run_python("-m", __name__, NUMBA_CACHE_DIR=str(tmp_path), **variables)
    used, found = json.loads(done.stdout)
    assert product in used
    assert found == GOLDEN


if __name__ == "__main__":
    from sparknorm.kernels.jit.int8 import PRODUCT

    print(json.dumps([PRODUCT, digests()]))
