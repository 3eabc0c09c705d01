"""The paper's OB-Hypersim recipe.

    modot train --config ob_hypersim

The paper reports Abs Rel 0.2963 and boundary F-score 0.5163 (with the refiner, 0.2954 and 0.5109).
We have not run it at full length.
"""

from ml_collections import ConfigDict

from modot_jax.config import paper_config


def get_config() -> ConfigDict:
    config = paper_config("ob_hypersim")
    config.data.root = "data"
    config.data.train_list = "data/splits/hypersim_filtered_train.txt"
    config.data.test_list = "data/splits/hypersim_filtered_test.txt"

    # The authors scheduled 20 and 10 epochs, and stopped early.
    config.stage1.steps = 50_000
    config.stage1.horizon = 68_840
    config.stage1.constraint_start = 20_000

    config.stage2.steps = 20_000
    config.stage2.horizon = 34_420
    return config
