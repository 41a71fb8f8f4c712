"""How good a model is on labelled rows, from sums that merge alike in any order."""
