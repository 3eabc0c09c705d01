"""The zero-shot test on OB-EntitySeg, for a model that was trained on OB-Hypersim.

    modot evaluate MODEL --config ob_entityseg

The paper's ODS of 0.676 probably uses `--variant authors`.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.layout = "ob_entityseg"
    config.data.root = "data/ob_entityseg"

    config.evaluation.boundary_threshold = 0.5
    return config
