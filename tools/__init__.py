"""Checks that CI runs on the project itself."""
