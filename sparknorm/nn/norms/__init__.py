"""Layers that normalize, and the statistics that they need."""
