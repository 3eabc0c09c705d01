"""Synthetic furnished rooms, ray-cast with exact depth, normals, instances and boundaries.

World coordinates are in metres, with y up and the floor at y = 0.
"""
