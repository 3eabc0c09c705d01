"""The paper's NYUv2-OC++ recipe, which reverses NYUD-v2's splits.

    modot train --config nyud_ocpp

It trains on the 654 test images, which alone have OC++ boundaries, and scores depth on the 795
training images. The paper reports Abs Rel 0.1097 with the refiner. We have not run it.
"""

import math

from ml_collections import ConfigDict

from modot_jax.config import load_preset

EPOCH_COUNT = 50
TRAIN_SAMPLE_COUNT = 654


def get_config() -> ConfigDict:
    config = load_preset("nyud")
    config.data.layout = "nyud_ocpp"
    config.data.root = "data/nyud_mat"
    config.data.train_list = "data/splits/val_list.txt"
    config.data.test_list = "data/splits/train_list.txt"

    for stage in (config.stage1, config.stage2):
        stage.steps = EPOCH_COUNT * math.ceil(TRAIN_SAMPLE_COUNT / stage.batch_size)
    config.stage1.constraint_start = 0

    config.evaluation.ods_max_distance = 0.0075
    return config
