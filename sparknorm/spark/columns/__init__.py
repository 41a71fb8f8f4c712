"""Finding a DataFrame's columns, and checking their types before any job runs."""
