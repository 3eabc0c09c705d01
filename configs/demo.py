"""A small network on rendered rooms, in a few minutes on a CPU and with no download.

    make demo

docs/results.md has its scores.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.layout = "rooms"
    config.data.colour_jitter = False
    config.data.rooms.image_size = (48, 64)

    config.model.size = "nano"
    config.model.pretrained = None
    config.model.max_drop_rate = 0.0
    config.model.max_depth = 10.0
    config.precision = "float32"

    config.stage1.steps = 1000
    config.stage1.learning_rate = 2e-3

    config.stage2.steps = 200
    config.stage2.learning_rate = 5e-3

    config.evaluation.baselines = True
    return config
