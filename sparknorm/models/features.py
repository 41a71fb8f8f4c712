"""Choosing the columns of a table that a fit learns from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sparknorm.arrow_tables import matching
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.frames.inputs import Inputs, column_names
from sparknorm.models.tasks import Classification, SupervisedTask

# What other tools leave in a table for their own use.
_BOOKKEEPING = re.compile(
    r"(CrossValidator|TrainValidationSplit)_\w+_rand"  # MLlib's tuners
    r"|__index_level_\d+__|Unnamed: 0(\.\d+)*|"  # pandas, whose index has no name in a CSV file
    r"|_corrupt_record|_rescued_data|_metadata"  # Spark's readers
    r"|_change_type|_change_ordinal|_commit_(version|timestamp|snapshot_id)"  # change feeds
    r"|_(hoodie|airbyte|fivetran|dlt|sdc)_\w+"  # loaders
)
ASSEMBLED = "features"


@dataclass(frozen=True)
class Roles:
    """The part that each column plays in a fit."""

    task: SupervisedTask
    inputs: Inputs
    weight: str | None = None
    validation: str | None = None

    def features(self, names: Sequence[str], is_assembled: bool) -> list[str]:
        """The features that were named, or else all columns that play no other part.

        A table `is_assembled` if it has a Vector called "features". As in MLlib, that is then the
        only one: the other columns are what it was made from, and often the label as text.
        """
        inputs, label = self.inputs, self.task.label_col
        if inputs.image or inputs.shape or isinstance(inputs.columns, dict):
            raise ConfigError("image, inputShape and inputMap need a net of your own; set module")
        if inputs.columns is not None or is_assembled:
            named = list(dict.fromkeys(column_names(inputs.columns or ASSEMBLED)))
            if any(matching(names, name) == matching(names, label) != [] for name in named):
                raise ConfigError(f"the label {label!r} cannot be one of the features")
            return named
        others = [name for name in (label, self.weight, self.validation) if name]
        taken = {own for name in others for own in _spellings(name, names)}
        found = [name for name in names if name not in taken and not _BOOKKEEPING.fullmatch(name)]
        if "_c1" not in names:  # Spark's name for that index, and not for a file without a header.
            found = [name for name in found if name != "_c0"]
        self._refuse_predictions(found)
        return found

    def _refuse_predictions(self, names: Sequence[str]) -> None:
        """An earlier model's predictions were made from the label, and new rows lack them."""
        outputs = [
            name
            for name in dict.fromkeys([*self.task.output_names(), *Classification().output_names()])
            if name in names
        ]
        # A table may well have a probability of its own.
        if outputs and outputs != ["probability"]:
            raise SchemaError(
                f"the column {outputs[0]!r} already exists, and may hold an earlier model's "
                "predictions; drop it, or to learn from it rename it or name it among the features"
            )


def _spellings(name: str, names: Sequence[str]) -> list[str]:
    """The columns that `name` may mean, or else the struct in which it is a field."""
    return matching(names, name) or matching(names, name.partition(".")[0])
