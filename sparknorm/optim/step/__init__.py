"""One synchronized training step."""
