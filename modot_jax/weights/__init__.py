"""Stored weights: model directories, and converters for PyTorch checkpoints."""
