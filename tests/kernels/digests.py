"""Hashes of what the compiled kernels give for fixed inputs. As a script, it prints them."""

import hashlib
import json
import math

import numpy as np

import sparknorm
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.convolution import Filters
from sparknorm.kernels.jit.vector import REGISTER_BYTES
from sparknorm.kernels.norms import Norm
from tests.kernels.support import COMPILED, CONVOLUTIONS, convolution_case, uniform

EDGES = np.array([0, 31, 31, 40, 333])


def functions(x, g):
    for function in COMPILED.exp, COMPILED.tanh, COMPILED.erf:
        yield function(9 * x)
    yield from (COMPILED.log(1 + x * x), COMPILED.log1p(x), COMPILED.power(abs(x), -0.75))
    for approximate in False, True:
        yield from (COMPILED.gelu(5 * x, approximate), COMPILED.gelu_gradient(x, g, approximate))


def products(x, g):
    for outputs in 7, 27, 75:
        yield COMPILED.linear(x, COMPILED.pack_weights(g[:outputs]))
        yield COMPILED.linear_input_gradient(x[:outputs], g[: x.shape[1], :outputs])
        yield COMPILED.linear_weight_gradient(g, x[:, :outputs], EDGES)


def sums(x, g):
    yield COMPILED.sum_rows(x, EDGES)
    for channels in 300, 20:
        planes, gradients = (array.reshape(len(x), channels, -1) for array in (x, g))
        affine = Affine.of(*g[:3, :channels], relu=True).rounded(channels, x.dtype)
        yield from (COMPILED.sum_along(planes), COMPILED.moments(planes, EDGES).pack())
        yield COMPILED.affine_sums(planes, gradients, affine, EDGES)
        yield COMPILED.affine(planes, affine)
        yield COMPILED.affine_gradient(planes, gradients, affine, *x[:2, :channels].copy())
    ids, offsets = np.arange(3 * len(x)) % 7, np.arange(len(x) + 1) * 3
    yield COMPILED.embed(x, ids, offsets, True)
    yield COMPILED.embed_gradient(g, ids, offsets, True, EDGES, np.empty_like(x))


def norms(x, g):
    unit, inverse = COMPILED.standardize(x, 1e-5, True)
    yield from (unit, inverse, COMPILED.standardize_gradient(unit, g, inverse, True))
    for p in 1, 2, 2.5, math.inf:
        norm = Norm(p, 1e-10, False, g[0].astype(np.float64))
        yield from (norm.apply(x), *norm.gradients(x, g, EDGES))


def convolutions(x, _):
    rng = np.random.default_rng(1)
    for name in CONVOLUTIONS:
        weight, groups, window, images, g = convolution_case(name, x.dtype, rng)
        filters = Filters(weight, groups)
        yield from (filters.convolve(images, window), filters.transposed(g, window, images.shape))
        yield filters.weight_gradient(images, g, window, np.array([0, 2, 15]))


def digests():
    found = {}
    for family in functions, products, sums, norms, convolutions:
        digest = hashlib.sha256()
        for dtype in np.float32, np.float64:
            with sparknorm.engine("numba"):
                for result in family(*uniform(np.random.default_rng(0), (2, 333, 300), dtype)):
                    assert np.isfinite(result).all()
                    digest.update(result.tobytes())
        found[family.__name__] = digest.hexdigest()[:16]
    return found


if __name__ == "__main__":
    print(json.dumps([REGISTER_BYTES, digests()]))
