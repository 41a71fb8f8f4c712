"""Synchronized training as one Spark job."""
