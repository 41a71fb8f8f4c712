"""Large models fit Spark's default heap and message size."""

import sys

import pytest

from tests.deployment.support import call

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("master", ["local[2]", "local-cluster[2,1,1024]"])
def test_500_mb_save_load_and_transform_and_200_mb_train(master, tmp_path):
    printed = call(sys.executable, "-m", "tests.deployment.large_model_job", master, tmp_path)
    assert "the weights are those of a fit on arrays" in printed
    assert (tmp_path / "run/checkpoint.safetensors").stat().st_size > 200 << 20
