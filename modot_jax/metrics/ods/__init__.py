"""The BSDS boundary benchmark: ODS, OIS and AP, from one-to-one matching within a radius."""

from modot_jax.metrics.ods.benchmark import (
    best_counts,
    compute_precision_recall,
    count_matches,
    summarise,
)

__all__ = ["best_counts", "compute_precision_recall", "count_matches", "summarise"]
