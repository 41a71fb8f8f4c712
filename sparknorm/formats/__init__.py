"""Other frameworks' model files. Each format is a subpackage, imported on demand."""
