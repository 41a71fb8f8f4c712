"""The manual's examples run, each page's in order."""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.deployment.support import ROOT, call

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The others take long, or download a model.
QUICK_PAGES = ("architecture", "bigdl", "caffe", "extending", "pipelines", "same-bits", "training")
# These give Spark relative paths, which the shared session would look for in its own folder.
OWN_PROCESS = ("scaling",)
COMMANDS_AFTER_PYTHON = ("shipping",)
# What the examples take the reader to have.
FILES = {
    "deploy.prototxt": "caffe/fmnist_bn_deploy.prototxt",
    "net.caffemodel": "caffe/fmnist_bn_iter600.caffemodel",
    "solver.prototxt": "caffe/fmnist_bn_solver.prototxt",
    "train.prototxt": "caffe/fmnist_bn_train.prototxt",
    "fmnist_bn_train.prototxt": "caffe/fmnist_bn_train.prototxt",
    "model.bigdl": "bigdl/mlp.bigdl",
    "split.bigdl": "bigdl/mlp_split.bigdl",
    "split.bin": "bigdl/mlp_split.bin",
}
VARIABLES = {"images": np.ones((2, 1, 28, 28)), "labels": [0, 1], "row": {"out": [-1.0] * 14}}
TABLES = ("table.csv", "sales.csv", "new.csv", "arriving/first.csv")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, recorded in FILES.items():
        shutil.copy(ROOT / "tests/data" / recorded, name)
    for folder in ("arriving", "photos", "events/dt=2024-01-31"):
        Path(folder).mkdir(parents=True)
    for name in TABLES:
        Path(name).write_text("age,spend_may,spend_june\n30,1.5,2\n40,4,1\n")
    for name, years in ("txhousing.csv", range(2008, 2016)), ("next_year.csv", [2016]):
        rows = [f"{c},{y},{y % 7 + m},{y * m}" for c in "AB" for y in years for m in range(1, 13)]
        Path(name).write_text("\n".join(["city,year,sales,median", *rows]))
    for name in "loans.csv", "later.csv", "events/dt=2024-01-31/loans.csv":
        rows = [f"{i % 7},{90210 + i % 2},{'yes' if i % 2 else 'no'}" for i in range(30)]
        Path(name).write_text("\n".join(["years,zip,repaid", *rows]))
    Image.new("RGB", (40, 30)).save("photos/a.png")
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem not in QUICK_PAGES))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_python_examples_run(page, spark, readers_folder):
    Path("examples.py").write_text("\n".join(blocks(page, "python")))
    if page.stem in OWN_PROCESS:
        call(sys.executable, "examples.py", cwd=readers_folder)
        return
    mlflow = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DFS_TMP": str(readers_folder / "dfs")}
    with mock.patch.dict(os.environ, mlflow):
        runpy.run_path("examples.py", VARIABLES, "__main__")
    if page.stem in COMMANDS_AFTER_PYTHON:
        run_commands(page, readers_folder)


def run_commands(page, folder):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith("sparknorm ")]
    assert commands
    for command in commands:
        call(*command, *["--once"] * ("--stream" in command), cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/cli.md"])
def test_commands_run(page, readers_folder):
    run_commands(ROOT / page, readers_folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_api_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs/build_api.py"))
    assert builder["TARGET"].read_text() == builder["reference"](), "run python docs/build_api.py"
