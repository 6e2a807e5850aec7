"""Folds, scores, submissions and the baseline model."""
