"""Why a model predicts what it does: Shapley values of raw columns, and their importances."""
