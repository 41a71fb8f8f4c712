"""Reading and writing Parquet files in Python workers, where that equals Spark's own."""
