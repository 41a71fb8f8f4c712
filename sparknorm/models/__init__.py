"""A model is named input columns, a net and a task. None of it needs Spark."""
