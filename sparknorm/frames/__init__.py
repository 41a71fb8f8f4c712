"""Arrow columns into a net's batches, and its outputs into columns. None of it needs Spark."""
