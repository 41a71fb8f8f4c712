"""Modules on DataFrames. Everything works on any existing session, with no set-up call."""

from sparknorm.spark.columns.images import ImageOptions, read_images
from sparknorm.spark.scoring.column_function import module_udf
from sparknorm.spark.statistics.batch_norm import fit_statistics

__all__ = ["ImageOptions", "fit_statistics", "module_udf", "read_images"]
