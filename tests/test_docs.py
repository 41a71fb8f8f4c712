"""The manual's `python` blocks run, each page's in order. Fragments are fenced as `py`."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the examples take the reader to have.
CAFFE_FILES = {
    "deploy.prototxt": "fmnist_bn_deploy.prototxt",
    "net.caffemodel": "fmnist_bn_iter600.caffemodel",
    "solver.prototxt": "fmnist_bn_solver.prototxt",
    "train.prototxt": "fmnist_bn_train.prototxt",
    "fmnist_bn_train.prototxt": "fmnist_bn_train.prototxt",
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, recorded in CAFFE_FILES.items():
        shutil.copy(ROOT / "tests/data/caffe" / recorded, name)
    given = {"images": np.ones((2, 1, 28, 28)), "labels": [0, 1]}
    Path("examples.py").write_text("\n".join(examples(page)))
    runpy.run_path("examples.py", given, "__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_api_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs/build_api.py"))
    assert builder["TARGET"].read_text() == builder["reference"](), "run python docs/build_api.py"
