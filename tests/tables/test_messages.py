import pytest

from sparknorm.cli.job.choosing import chosen_label
from sparknorm.errors import SchemaError


def test_a_missing_label_names_its_flag():
    assert chosen_label("sex", ["mass", "Sex"]) == ["Sex"]
    with pytest.raises(SchemaError, match="no column 'label' for --label; choose from mass, Sex"):
        chosen_label("label", ["mass", "Sex"])
