"""Depth and boundary metrics of one image, as pure NumPy functions.

Maps are (H, W). A pixel is valid if its target depth is positive, and only valid pixels are scored.
docs/metrics.md defines each metric.
"""
