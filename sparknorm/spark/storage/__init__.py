"""Files and folders on any of Spark's file systems."""
