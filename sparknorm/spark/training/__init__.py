"""Synchronized training as one barrier job."""
