"""The baseline ranker, its predictions and the submission."""
