"""The `indoor` model: a compact decoder on a frozen DINOv2-Small, trained on a CPU.

    modot train --config indoor

docs/indoor.md has the commands that create its datasets, and its scores.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.root = "data/nyud_snapped"
    config.data.extra_roots = ("data/interiors",)
    config.data.extra_weights = (0.6,)
    config.data.val_count = 40
    config.data.short_side = 336
    config.data.colour_jitter = False

    config.model.size = "dinov2_small"
    config.model.max_depth = 10.0
    config.precision = "float32"

    config.loss.depth_weight = 1.0
    config.loss.gradient_weight = 0.25
    config.loss.background_weight = 5.0
    config.loss.constraint_weight = 0.0

    config.stage1.freeze_encoder = True
    config.stage1.steps = 4500
    config.stage1.batch_size = 2
    config.stage1.crop = None
    config.stage1.learning_rate = 1e-3
    config.stage1.warmup_steps = 20
    config.stage1.average_steps = 400
    config.stage1.boundary_weights = (0.0, 0.0, 0.0, 0.0, 4.0)
    config.stage2.steps = 0

    config.evaluation.protocol = "newcrfs"
    config.evaluation.flip = False
    config.evaluation.ods = False
    return config
