"""The demo with our changes to the paper's recipe, for sharper and more accurate depth.

    modot train --config improved

docs/results.md compares the two.
"""

from ml_collections import ConfigDict

from modot_jax.config import load_preset


def get_config() -> ConfigDict:
    config = load_preset("demo")
    config.model.learned_upsampler = True

    # With warmup, the decoders are stable at a higher learning rate. The encoder's learning rate
    # remains 2e-3.
    config.stage1.warmup_steps = 60
    config.stage1.learning_rate = 5e-3
    config.stage1.encoder_rate_share = 0.4
    config.stage1.average_steps = 50
    return config
