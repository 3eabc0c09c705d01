"""Trains both stages of MoDOT. The entry point is `train.train`."""
