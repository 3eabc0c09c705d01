"""The zero-shot test on OB-DIODE, for a model that was trained on OB-Hypersim.

    modot evaluate MODEL --config ob_diode

The paper's ODS of 0.699 probably uses `--variant authors`.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.layout = "ob_diode"
    config.data.root = "data/ob_diode"

    config.evaluation.boundary_threshold = 0.5
    return config
