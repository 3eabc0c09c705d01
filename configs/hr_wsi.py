"""Relative depth from HR-WSI's stereo images, with the full loss of Xian et al. (CVPR 2020).

    modot train --config hr_wsi

US patent 11,367,206 claims training with edge-guided pairs. No other preset samples them, and
--config.loss.pairs.edge=0 disables them. HR-WSI is for research only.

The crop and the loss are that paper's. The network, the size of the images and the schedule are our
own, and we have not run them at full length.
"""

from ml_collections import ConfigDict

from modot_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.layout = "hr_wsi"
    config.data.root = "data/HR-WSI"
    config.stage1.crop = (448, 448)

    config.loss.depth_weight = 0.0
    config.loss.ranking_weight = 1.0
    config.loss.gradient_weight = 0.2
    config.loss.pairs.random = 10_000
    config.loss.pairs.edge = 30_000
    config.loss.pairs.instance = 9_000  # Only for samples with instance masks.

    # The remaining settings are not from that paper.
    config.data.short_side = 512
    config.model.size = "tiny"
    config.model.tasks = "depth"  # There are no boundary labels.
    config.stage1.steps = 75_000  # About 30 epochs.
    config.stage1.learning_rate = 2e-4
    config.stage1.encoder_rate_share = 0.2
    config.stage1.warmup_steps = 500

    config.evaluation.ordinal_error = True
    return config
