"""`sparknorm.load` on the folders that Spark saves, without Spark."""

import shutil
from pathlib import Path

import pytest

import sparknorm
from sparknorm.errors import FormatError, SparknormWarning

NET = next((Path(__file__).parent / "data/format1/pipeline/stages").glob("1_*"))


def lay_out(root, *stages):
    """Make these folders, with a real saved stage in each one that is called NNClassifier."""
    for stage in stages:
        if "NNClassifier" in stage:
            shutil.copytree(NET, root / stage)
        else:
            (root / stage / "metadata").mkdir(parents=True)


@pytest.mark.parametrize("within", ["", "bestModel/", "stages/0_PipelineModel_0123456789ab/"])
def test_stages_before_the_net_are_named(tmp_path, within):
    names = "0_VectorAssembler_4463a4b2288c", "1_StandardScaler_e76e5b110bda", "2_NNClassifier_1"
    lay_out(tmp_path, *(f"{within}stages/{name}" for name in names))
    with pytest.raises(FormatError, match="runs VectorAssembler, StandardScaler before") as raised:
        sparknorm.load(tmp_path)
    alone = tmp_path / within / "stages" / names[2]
    assert f"load {alone} for the net alone" in str(raised.value)
    assert sparknorm.load(alone) == sparknorm.load(NET)


def test_stages_after_the_net_are_left_out_with_a_warning(tmp_path):
    lay_out(tmp_path, "stages/0_NNClassifier_1", "stages/1_IndexToString_4463a4b2288c")
    with pytest.warns(SparknormWarning, match="runs IndexToString after its net"):
        assert sparknorm.load(tmp_path) == sparknorm.load(NET)


def test_a_net_in_a_nested_pipeline_is_not_overlooked(tmp_path):
    lay_out(tmp_path, "stages/0_PipelineModel_1/stages/0_NNClassifier_1", "stages/1_NNClassifier_2")
    with pytest.raises(FormatError, match="several modules"):
        sparknorm.load(tmp_path)
