"""Summaries of a whole DataFrame, and the scalers and reports that are made from them."""
