"""`Module`, its fields, the context of a call, and the model file."""
