"""examples/, against a ResNet-18 written with torch's functions."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.nn import functional

import sparknorm
from examples.resnet18 import build
from sparknorm.spark import ImageOptions

SCRIPT = Path(__file__).parents[2] / "examples" / "resnet_embeddings.py"


def torch_features(arrays, x, refit=False):
    """The pooled features. `refit` first sets each batch norm, in `arrays` too, from its input."""
    weights = {key: torch.from_numpy(array) for key, array in arrays.items()}

    def unit(x, conv, bn, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        mean, variance = weights[f"{bn}.running_mean"], weights[f"{bn}.running_var"]
        if refit:
            variance[:], mean[:] = torch.var_mean(x.double(), (0, 2, 3))
        return functional.batch_norm(
            x, mean, variance, weights[f"{bn}.weight"], weights[f"{bn}.bias"]
        )

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = unit(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu()
        if shrinks:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (unit(y, f"{block}.conv2", f"{block}.bn2") + x).relu()
    return x.mean((2, 3))


@pytest.fixture
def weights():
    from huggingface_hub import hf_hub_download

    return safetensors.numpy.load_file(
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    )


@pytest.fixture
def photos(tmp_path, rng):
    """Twelve cuts of scikit-learn's two photographs, and a file that is not an image."""
    folder = tmp_path / "photos"
    folder.mkdir()
    for index, photo in enumerate(load_sample_images().images * 6):
        top, left = rng.integers(150, size=2)
        height, width = rng.integers(200, 400, size=2)
        Image.fromarray(photo[top : top + height, left : left + width]).save(
            folder / f"{index}.jpg"
        )
    (folder / "notes.txt").write_text("not an image")
    return folder


def standardized(folder):
    options = ImageOptions((224, 224), resize_shorter=235, interpolation="bicubic")
    pixels = np.stack([options.decode(path.read_bytes()) for path in sorted(folder.glob("*.jpg"))])
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.from_numpy(pixels) / 255 - mean) / deviation


def test_the_builder_has_resnet18s_size():
    net = build()
    assert sum(array.size for array in net.parameters().values()) == 11_689_512
    assert net.predict(np.empty((0, 3, 224, 224), "f4")).shape == (0, 1000)


@pytest.mark.slow
def test_class_scores_match_torch(weights, photos):
    x = standardized(photos)
    expected = torch_features(weights, x).numpy() @ weights["fc.weight"].T + weights["fc.bias"]
    actual = build(weights).predict(x.numpy())
    print("largest difference in the scores:", np.abs(actual - expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("refit", [False, True])
def test_the_example_matches_torch(refit, weights, photos, tmp_path):
    output = tmp_path / "output"
    command = [sys.executable, SCRIPT, photos, output, "--master", "local[2]"]
    subprocess.run(command + ["--refit"] * refit, check=True, cwd=tmp_path)

    expected = functional.normalize(torch_features(weights, standardized(photos), refit)).numpy()
    actual = np.array(pq.read_table(output / "embeddings").sort_by("path")["embedding"].to_pylist())
    print("largest difference in the embeddings:", np.abs(actual - expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    last = sparknorm.load(output / "model.safetensors")["layer4.1.bn2"]
    np.testing.assert_allclose(last.running_var, weights["layer4.1.bn2.running_var"], rtol=1e-3)
