"""Modules on DataFrames. Everything works on any existing session, with no set-up call."""

from sparknorm.spark.column_function import module_udf
from sparknorm.spark.images import ImageOptions, read_images
from sparknorm.spark.statistics import fit_statistics

__all__ = ["ImageOptions", "fit_statistics", "module_udf", "read_images"]
