"""Running a net over a DataFrame, by the fastest route that gives the right rows."""
