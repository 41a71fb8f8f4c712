"""Modules that are made of other modules."""
