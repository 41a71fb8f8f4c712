"""Scoring one row at a time, with the bits that a frame gets."""
