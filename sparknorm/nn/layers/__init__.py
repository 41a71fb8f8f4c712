"""Products, activations, pooling, and layers that move values."""
