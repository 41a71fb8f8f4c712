"""A worker's rows: their hashes, their storage and their order."""
