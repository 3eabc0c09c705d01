"""Depth maps with analytic occlusion boundaries, and simulated depth formats."""

import numpy as np

from benchmarks.labelling import quantize_to_8_bits, round_to_float16
from modot_jax.geometry import Camera

SHAPE = (96, 128)
CAMERA = Camera.from_fov(60, *SHAPE)
TILTED_CAMERA = Camera(110, 112, 70, 58, (0.01, -0.02, 0.03, 0.05))
BOX = np.s_[30:60, 40:90]


def make_plane(normal, center_depth_meters, camera=CAMERA, shape=SHAPE):
    """Returns (H, W) planar depth, which is 0 beyond the horizon, and (H, W, 3) normals."""
    normal = np.array(normal) / np.linalg.norm(normal)
    projection = -np.tensordot(normal, camera.compute_rays(*shape), 1)
    depth = np.where(
        projection > 1e-3, center_depth_meters * normal[2] / np.maximum(projection, 1e-3), 0
    )
    return depth.astype(np.float32), np.tile(normal.astype(np.float32), (*shape, 1))


def make_box_scene(distance_meters=2.0):
    """Returns the depth of a rectangle in front of a slanted wall at 4 m, and its outline mask."""
    depth, _ = make_plane((0.3, 0.2, 1), 4)
    depth[BOX] = distance_meters
    outline = np.zeros(SHAPE, bool)
    outline[BOX] = True
    outline[31:59, 41:89] = False
    return depth, outline


def simulate_kinect(depth, generator):
    """Adds disparity noise, rounds to integer disparity, and rounds depth to millimetres."""
    disparity = np.round(351 / depth + generator.normal(0, 0.4, depth.shape))
    return np.round(351 / disparity, 3).astype(np.float32)


QUANTIZERS = {
    "float32": lambda depth: depth,
    "float16": round_to_float16,
    "millimeters": lambda depth: np.round(depth, 3),
    "1/512 m": lambda depth: np.round(depth * 512) / 512,
    "8 bits": lambda depth: quantize_to_8_bits(depth) * depth.max(),
}
