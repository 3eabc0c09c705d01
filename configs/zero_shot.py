"""The zero-shot test of relative depth of Xian et al. (CVPR 2020), for any model.

    modot evaluate MODEL --config zero_shot --config.data.layout=tum --config.data.root=data/tum

Their test sets are the layouts ibims1, tum, sintel, nyud_mat, kitti and diode.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.layout = "ibims1"
    config.data.root = "data/ibims1"

    config.evaluation.protocol = "xian"
    config.evaluation.ods = False
    return config
