"""Summaries of a table's columns that depend on its values alone, not on their order or split."""
