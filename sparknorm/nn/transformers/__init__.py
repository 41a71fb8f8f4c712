"""Attention, and the encoders of the BERT family that are built from it."""
