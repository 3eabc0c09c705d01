"""Scores a model, or the saved predictions of any model, under a named protocol."""
