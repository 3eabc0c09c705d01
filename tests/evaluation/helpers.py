"""In-memory datasets and scoring helpers for the evaluation tests."""

import json

import numpy as np

from modot_jax.config.schema import EvaluationConfig
from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.evaluation.protocols import Protocol
from modot_jax.evaluation.scoring import convert_predicted_depth, score_image
from tests.factories import METRIC_DEPTH, run_cli

LINE = np.zeros((200, 200), bool)
LINE[20:180, 100] = True


def create_dataset(*samples, scale="metric"):
    refs = [SampleRef(str(index), {}) for index in range(len(samples))]
    return Dataset("test", refs, lambda ref: samples[int(ref.name)], scale, "planar")


def create_constant_sample(depth, size=(4, 4)):
    return Sample("a", np.empty(0), np.full(size, depth, np.float32))


def score_prediction(sample, depth, model_depth=METRIC_DEPTH, boundary=None, **settings):
    protocol = Protocol.from_config(
        EvaluationConfig(**settings), create_dataset(sample), model_depth, model_depth.output_unit
    )
    depth, _ = convert_predicted_depth(protocol, sample, np.float32(depth), model_depth.kind)
    return score_image(protocol, sample, depth, boundary)


def run_score(tmp_path, task, *options, predictions="predicted", target="target"):
    """Returns the scores that `modot score` writes as JSON, or None if it fails."""
    files = ["--predictions", tmp_path / predictions, "--truth", tmp_path / target]
    exit_status = run_cli("score", task, *files, "--json", tmp_path / "scores.json", *options)
    return None if exit_status else json.loads((tmp_path / "scores.json").read_text())
