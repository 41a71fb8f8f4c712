"""What a command is asked to do: its job file, flags, files and session."""
