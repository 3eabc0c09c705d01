"""The zero-shot test on iBims-1, for a model that was trained on OB-Hypersim.

    modot evaluate MODEL --config ibims1

It scores unaligned metric predictions, as planar depth. The paper's Abs Rel of 0.1929 uses
`--protocol authors_zero_shot`. For the official archive, pass `--config.data.layout=ibims1`.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.layout = "ibims1_or"
    config.data.root = "data/iBims1_OR"

    config.evaluation.boundary_threshold = 0.5
    config.evaluation.depth_range = (0.001, 52.0)
    config.evaluation.ibims_metrics = True
    return config
