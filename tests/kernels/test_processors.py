"""The same bits on every processor, and a way on where Numba does not work."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.kernels.digests import digests
from tests.optim import whole_fits

# These change only when the order of some arithmetic does, and then so do users' results.
GOLDEN = {
    "functions": "122a58065947c03c",
    "products": "0f31fc1e6ed783e7",
    "sums": "d0869e47bfd58b61",
    "norms": "916dac814f5fc9c4",
    "convolutions": "d11f9ac02e137108",
}
HASWELL_FEATURES = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+bmi,+bmi2,+popcnt,+64bit"


def run_python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )


def test_this_processor_gives_the_golden_bits():
    assert digests() == GOLDEN


@pytest.fixture(scope="module")
def avx2(tmp_path_factory):
    """The variables that keep Numba, NumPy and OpenBLAS from AVX-512."""
    if platform.machine() != "x86_64":
        pytest.skip("it runs code compiled for AVX2")
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": HASWELL_FEATURES,
        "NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("numba")),
        "NPY_DISABLE_CPU_FEATURES": " ".join(f for f in found if "512" in f or f == "X86_V4"),
        "OPENBLAS_CORETYPE": "Haswell",
    }


@pytest.mark.slow
def test_avx2_gives_the_golden_bits(avx2):
    assert json.loads(run_python("-m", "tests.kernels.digests", **avx2).stdout) == [32, GOLDEN]


@pytest.mark.slow
def test_avx2_trains_every_layer_criterion_and_optimizer_to_the_same_bits(avx2):
    done = run_python("-m", "tests.optim.whole_fits", **avx2)
    assert json.loads(done.stdout) == whole_fits.fingerprints()


BROKEN_COMPILER = """
import numba.core.compiler
def refuse(*arguments, **options):
    raise RuntimeError("LLVM IR parsing error\\nand much more")
numba.core.compiler.compile_extra = refuse
"""
NORMALIZE_TWICE = """
import warnings
import sparknorm
from sparknorm import errors, nn
warnings.simplefilter("always")
print([nn.Normalize(eps=0).predict([[0.0, 4.0]]).tolist() for _ in range(2)][-1])
try:
    with sparknorm.engine("numba"):
        nn.Normalize().predict([[0.0, 4.0]])
except errors.ConfigError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("prelude", "variables"),
    [(BROKEN_COMPILER, {}), ("", {"NUMBA_DISABLE_JIT": "1"})],
    ids=["broken", "disabled"],
)
def test_a_numba_that_cannot_compile_leaves_numpy_and_one_warning(prelude, variables, tmp_path):
    done = run_python("-c", prelude + NORMALIZE_TWICE, NUMBA_CACHE_DIR=str(tmp_path), **variables)
    result, refusal = done.stdout.splitlines()
    assert result == "[[0.0, 1.0]]"
    assert "cannot compile the kernels" in refusal
    assert done.stderr.count("do not promise the same bits") == 1
