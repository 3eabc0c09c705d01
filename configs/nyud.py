"""The paper's NYUD-v2 recipe.

    modot train --config nyud

The paper reports Abs Rel 0.1169 and boundary F-score 0.1729. We have not run it at full length.
"""

import math

from ml_collections import ConfigDict

from modot_jax.config import paper_config

EPOCH_COUNT = 50
TRAIN_SAMPLE_COUNT = 795


def get_config() -> ConfigDict:
    config = paper_config("nyud")
    config.data.root = "data"
    config.data.train_list = "data/splits/train_list.txt"
    config.data.test_list = "data/splits/val_list.txt"

    config.loss.smoothness_weight = 0.1

    for stage in (config.stage1, config.stage2):
        stage.batch_size = 4
        stage.crop = None
        stage.steps = EPOCH_COUNT * math.ceil(TRAIN_SAMPLE_COUNT / stage.batch_size)
    config.stage1.boundary_weights = (0.5, 1.5, 1.5, 2.5, 5.0)
    config.stage1.constraint_start = 9_000
    config.stage2.learning_rate = 3e-3

    config.evaluation.ods_max_distance = 0.011
    return config
