"""Loss functions, and how a classifier's output is read."""
