"""The paper's OB-FUTURE recipe. Its depth is relative.

    modot train --config ob_future

The paper reports Abs Rel 0.0901 and boundary F-score 0.6131 (with the refiner, 0.0843 and 0.5415).
We have not run it at full length.
"""

import math

from ml_collections import ConfigDict

from modot_jax.config import paper_config

TRAIN_SAMPLE_COUNT = 17_267


def get_config() -> ConfigDict:
    config = paper_config("ob_future")
    config.data.root = "data/ob_future"
    config.data.train_list = "data/splits/19186_occ_9p.txt"
    config.data.test_list = "data/splits/19186_occ_1p.txt"

    config.loss.background_weight = 1.7
    config.loss.smoothness_weight = 0.1

    config.stage1.steps = 20 * math.ceil(TRAIN_SAMPLE_COUNT / config.stage1.batch_size)

    config.stage2.batch_size = 4
    config.stage2.learning_rate = 5e-5
    config.stage2.steps = 10 * math.ceil(TRAIN_SAMPLE_COUNT / config.stage2.batch_size)
    return config
