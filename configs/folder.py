"""A custom dataset of images and depth, in the "folder" layout of docs/data.md.

    modot train --config folder --config.data.root=my_data

A starting point for a few thousand samples: the paper's losses, a smaller encoder, a shorter run.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.layout = "folder"
    config.data.root = "data/folder"

    config.model.size = "tiny"

    config.stage1.steps = 10_000
    config.stage1.learning_rate = 1e-4

    config.stage2.steps = 2_000
    config.stage2.batch_size = 4
    config.stage2.crop = (768, 1024)  # Crops only images that are larger than this.
    return config
