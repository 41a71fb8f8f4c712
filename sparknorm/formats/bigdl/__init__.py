"""Models saved by BigDL, read without a JVM."""

from sparknorm.formats.bigdl.reader import load

__all__ = ["load"]
