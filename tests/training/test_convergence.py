"""Edge metrics improve with more training steps. `pytest -m slow -s` prints them."""

import json

import pytest

from tests.factories import run_cli


@pytest.mark.slow
def test_improved_preset_overfits_four_samples(tmp_path):
    data_flags = ["--config=improved", "--config.data.rooms.train_count=4"]
    data_flags += ["--config.data.rooms.test_count=1", "--config.evaluation.baselines=false"]
    schedule_flags = ["--config.stage1.horizon=320", "--config.stage2.steps=80"]
    schedule_flags += [f"--config.stage{number}.batch_size=4" for number in (1, 2)]
    history = []
    for steps in (20, 80, 320):
        run_flags = ["--workdir", tmp_path, f"--config.stage1.steps={steps}"]
        assert run_cli("train", *data_flags, *schedule_flags, *run_flags) == 0
        metrics_path = tmp_path / "fit.json"
        assert (
            run_cli(
                "evaluate", tmp_path / "model", *data_flags, "--split=train", "--json", metrics_path
            )
            == 0
        )
        history.append(json.loads(metrics_path.read_text())["refiner"])

    print(*history, sep="\n")
    for name, sign in (("f_score", 1), ("boundary_f1", 1), ("abs_rel", -1)):
        early, middle, late = (sign * metrics[name] for metrics in history)
        assert early < middle < late, name
    assert history[-1]["f_score"] > 0.8 and history[-1]["boundary_f1"] > 0.5
