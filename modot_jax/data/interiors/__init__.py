"""Cluttered interiors, ray-cast with exact depth, normals, instances and occlusion boundaries.

World coordinates are in meters, with y up. The floor is at y = 0.
"""

from modot_jax.data.interiors.render import render_interior

__all__ = ["render_interior"]
