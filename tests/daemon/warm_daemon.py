"""Spark's Python daemon, with the large libraries imported before it forks its workers.

Spark replaces a worker after each failed or cancelled task, and the tests have many of those.
Numba is left out, because it reads its number of threads when it is imported.
"""

import importlib
import runpy

for name in ("pandas", "pyarrow.compute", "pyarrow.parquet", "pyspark.ml", "zmq"):
    importlib.import_module(name)
runpy.run_module("pyspark.daemon", run_name="__main__")
