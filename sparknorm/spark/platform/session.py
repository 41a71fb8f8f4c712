"""What kind of Spark is running, and whether a value is one of its DataFrames."""

from pyspark.sql import DataFrame

from sparknorm.errors import ConfigError
from sparknorm.spark.internals import is_dataframe


def checked_dataframe(value: DataFrame, caller: str) -> DataFrame:
    """Return `value` if it is a Spark DataFrame. Otherwise tell `caller`'s user how to get one."""
    if is_dataframe(value):
        return value
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if kind.__module__.startswith("pyspark.pandas"):
        given, remedy = f"a pandas-on-Spark {kind.__name__}", "call its to_spark()"
    elif library == "numpy":
        given, remedy = "a NumPy array", "for arrays use module.predict or sparknorm.optim.fit"
    else:
        given = kind.__name__ if library == "builtins" else f"a {library} {kind.__name__}"
        remedy = "make one with spark.createDataFrame or spark.read"
    raise ConfigError(f"{caller} takes a Spark DataFrame, not {given}; {remedy}")
