"""Reading a job's input, and writing its output."""
