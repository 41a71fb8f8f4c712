"""Spark's private calls, sessions, and getting work and errors across to its workers."""
