"""The same bits on every processor, and a way on where Numba does not work."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.digests import digests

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


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code compiled for AVX2")
def test_avx2_gives_the_golden_bits(tmp_path):
    done = run_python(
        "-m",
        "tests.kernels.digests",
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES=HASWELL_FEATURES,
        NUMBA_CACHE_DIR=str(tmp_path),
    )
    assert json.loads(done.stdout) == [32, GOLDEN]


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
