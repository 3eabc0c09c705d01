"""The network, as Flax Linen modules. Start at `modot.py`.

Feature maps are (B, H, W, C). The `name=` strings are the paths of stored weights, so they cannot
change. Platform dispatch is only in `modot_jax.ops`.
"""
