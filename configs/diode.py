"""The zero-shot test on indoor DIODE, for a model that was trained on OB-Hypersim.

    modot evaluate MODEL --config diode

The paper shows predictions on this dataset, but reports no metrics.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.layout = "diode"
    config.data.root = "data/diode/val/indoors"

    config.evaluation.boundary_threshold = 0.5
    config.evaluation.depth_range = (0.001, 350.0)
    return config
