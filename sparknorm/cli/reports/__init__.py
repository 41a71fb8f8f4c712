"""The tables and pictures that commands show."""
