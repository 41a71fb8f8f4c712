"""Modules on DataFrames. Everything works on any existing session, with no set-up call."""

from sparknorm.spark.images import ImageOptions, read_images
from sparknorm.spark.statistics import fit_statistics
from sparknorm.spark.transform import module_udf

__all__ = ["ImageOptions", "fit_statistics", "module_udf", "read_images"]
