"""A whole fit: its settings, its loop, its checkpoints and its reports."""
