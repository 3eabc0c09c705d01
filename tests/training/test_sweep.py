"""`modot sweep`, with a fake `train`."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from modot_jax.config import load_config
from modot_jax.config.sweeps import read_sweep
from modot_jax.errors import InputError
from modot_jax.io.safe_write import write_json
from modot_jax.reports.sweep_summary import list_sweep_warnings
from tests.factories import CONFIG_DIRECTORY, run_cli, write_folder_dataset

SWEEP_TOML = """
config = "demo"
[common]
stage1.crop = [8, 12]
[variants]
plain = {}
fast = { stage1.learning_rate = 0.5, data.random_flip = false }
"""


@pytest.fixture
def trained_configs(monkeypatch, tmp_path):
    """Replaces `train` with a fake that records its config. Its abs_rel is seed + learning rate."""
    configs = []

    def fake_train(config, workdir):
        configs.append(config)
        if config.seed == 13 and config.data.random_flip:
            raise InputError("stage1 diverged")
        if config.seed == 14:
            raise RuntimeError("RESOURCE_EXHAUSTED")
        write_json(workdir / "config.json", dataclasses.asdict(config))
        metrics = {"abs_rel": config.seed + config.stage1.learning_rate}
        write_json(workdir / "metrics.json", {"stage1": metrics, "protocol": {"alignment": "none"}})

    monkeypatch.setattr("modot_jax.training.sweep.train", fake_train)
    monkeypatch.setattr("modot_jax.training.sweep.clear_compiled_steps", lambda: None)
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(SWEEP_TOML.replace("\n", "\r\n"), encoding="utf-8-sig")
    return configs


def test_sweep_resumes_and_reports_mean_and_std(trained_configs):
    assert run_cli("sweep", "mine.toml", "--seeds=1", "--only=fast") == 0
    assert run_cli("sweep", "mine.toml", "--seeds=1,3,5") == 0
    assert [(config.seed, config.data.random_flip) for config in trained_configs[:3]] == [
        (1, False), (1, True), (3, True),
    ]  # fmt: skip
    assert len(trained_configs) == 6 and {config.stage1.crop for config in trained_configs} == {
        (8, 12)
    }
    assert "| fast: stage1 | 3 | none | 3.5000 ± 2.0000 |" in " ".join(
        Path("runs/mine/sweep.md").read_text().split()
    )
    assert json.loads(Path("runs/mine/sweep.json").read_text())["rows"][0]["seeds"] == [1, 3, 5]


def test_summary_excludes_runs_with_other_settings(trained_configs):
    assert run_cli("sweep", "mine.toml") == 0
    assert (
        run_cli("sweep", "mine.toml", "--config.data.workers=3") == 0 and len(trained_configs) == 6
    )
    assert run_cli("sweep", "mine.toml", "--config.stage1.steps=7", "--only=fast") == 0
    assert len(trained_configs) == 9 and "plain" not in Path("runs/mine/sweep.md").read_text()


def sweep_folder_dataset():
    data = ["--config.data.layout=folder", "--config.data.root=data"]
    return run_cli("sweep", "mine.toml", "--seeds=1", "--only=fast", *data)


@pytest.mark.parametrize("name", ["room0", "room4"], ids=["train", "test"])
def test_finished_run_is_repeated_after_depth_changes(trained_configs, name):
    path = write_folder_dataset(Path("data")) / f"depth/{name}.npy"
    assert sweep_folder_dataset() == sweep_folder_dataset() == 0 and len(trained_configs) == 1
    np.save(path, np.load(path) / 2)
    assert sweep_folder_dataset() == 0 and len(trained_configs) == 2


def test_finished_sweep_fails_without_its_dataset(trained_configs, capsys):
    write_folder_dataset(Path("data"))
    assert sweep_folder_dataset() == 0
    shutil.rmtree("data")
    capsys.readouterr()
    assert sweep_folder_dataset() == 1 and "fast: stage1" not in capsys.readouterr().out


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_released_run_is_verified_if_it_has_a_checkpoint(trained_configs, has_checkpoint):
    write_folder_dataset(Path("data"))
    assert sweep_folder_dataset() == 0
    Path("runs/mine/fast/seed1/inputs.json").unlink()
    if has_checkpoint:
        Path("runs/mine/fast/seed1/checkpoints/stage1/2").mkdir(parents=True)
    assert sweep_folder_dataset() == 0 and len(trained_configs) == 1 + has_checkpoint
    assert "fast: stage1" in Path("runs/mine/sweep.md").read_text()


def test_sweep_warns_about_variants_scored_on_different_data():
    metrics = {name: {0: {"data_digests": {"depth": name}}} for name in "ab"}
    assert "differ in the dataset's depth" in list_sweep_warnings(metrics)[0]
    assert not list_sweep_warnings({"a": metrics["a"]})


def test_sweep_continues_after_failed_run(trained_configs, capsys):
    assert run_cli("sweep", "mine.toml", "--seeds=13,14,1") == 1
    assert len(trained_configs) == 6 and "plain/seed13: stage1 diverged" in capsys.readouterr().err
    assert "| plain: stage1 | 1 | none | 1.0020 |" in " ".join(
        Path("runs/mine/sweep.md").read_text().split()
    )


@pytest.mark.parametrize(
    ("addition", "option", "message"),
    [
        ("typo = { stage1.stesp = 1 }", "--seeds=0", "variant typo: config.stage1 has no field"),
        ('"../up" = {}', "--seeds=0", "with only a-z"),
        ("small = { model.size = 'slim' }", "--config.init_from=a", "which init_from fixes"),
        ("seeded = { seed = 4 }", "--seeds=0", "--seeds"),
        ("", "--only=slow", "no variant slow"),
    ],
)
def test_invalid_sweep_is_rejected_before_training(
    trained_configs, capsys, addition, option, message
):
    Path("mine.toml").write_text(SWEEP_TOML + addition)
    assert run_cli("sweep", "mine.toml", option) == 1
    assert message in capsys.readouterr().err and not trained_configs


def test_fuzzed_sweep_file_raises_only_input_error(tmp_path, generator):
    lines = [
        *SWEEP_TOML.split("\n"),
        "common = 1",
        "odd = 3",
        "[[variants]]",
        "x = { seed = [[1]] }",
    ]
    accepted_count = 0
    for _ in range(150):
        line_mask = generator.random(len(lines)) < [*[0.9] * (len(lines) - 4), *[0.2] * 4]
        text = "\n".join(line for line, is_kept in zip(lines, line_mask, strict=True) if is_kept)
        (tmp_path / "a.toml").write_text(text)
        with contextlib.suppress(InputError):
            assert read_sweep(tmp_path / "a.toml").load_configs(None, {})
            accepted_count += 1
    assert 0 < accepted_count < 120


@pytest.mark.parametrize(
    "path", sorted(CONFIG_DIRECTORY.glob("sweeps/*.toml")), ids=lambda path: path.stem
)
def test_builtin_variants_have_distinct_configs(path):
    configs = read_sweep(Path(path.stem)).load_configs(None, {})
    assert len(set(configs.values())) == len(configs) > 1


def test_recipes_sweep_matches_improved_preset():
    variant = read_sweep(Path("recipes")).load_configs(None, {})["improved"]
    step_overrides = {f"{x}.steps": str(getattr(variant, x).steps) for x in ("stage1", "stage2")}
    evaluation = {"evaluation.baselines": "false", "evaluation.protocol": "paper"}
    assert variant == load_config(Path("improved"), step_overrides | evaluation)
