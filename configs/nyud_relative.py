"""The slim network on NYUD-v2's 795 training images, with depth labels up to scale, on a CPU.

    modot train --config nyud_relative

docs/relative.md describes the data download.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.root = "data/nyud_relative"
    config.data.depth_scale = "up_to_scale"
    config.data.fov_degrees = 63.3  # The Kinect's horizontal field of view.
    config.data.short_side = 144
    config.data.colour_jitter = False

    config.model.size = "slim"
    config.model.max_drop_rate = 0.0
    config.model.learned_upsampler = True
    config.precision = "float32"

    config.loss.depth_weight = 0.0
    config.loss.scale_invariant_weight = 4.0
    config.loss.constraint_weight = 0.0
    config.loss.pairs.reach_px = 10

    config.stage1.steps = 1300
    config.stage1.batch_size = 3
    config.stage1.crop = (128, 192)
    config.stage1.learning_rate = 1e-3
    config.stage1.encoder_rate_share = 0.2
    config.stage1.warmup_steps = 50
    config.stage1.average_steps = 100

    config.stage2.steps = 150
    config.stage2.batch_size = 3
    config.stage2.learning_rate = 5e-3

    config.evaluation.protocol = "newcrfs"
    config.evaluation.ordinal_error = True
    config.evaluation.ods = False
    config.evaluation.batch_size = 6
    return config
