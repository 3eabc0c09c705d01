"""End-to-end runs of the nano network, through the command line."""

import json
import shutil

import filelock
import jax
import numpy as np
import pytest

import modot_jax
from modot_jax import cli
from modot_jax.weights.model_io import read_model, write_model
from tests import factories
from tests.factories import (
    CONFIG_DIRECTORY,
    assert_same_weights,
    render_test_room,
    save_array,
    write_folder_dataset,
)
from tests.training import processes

pytestmark = pytest.mark.xdist_group("runs")  # One process, so that the steps compile once.


def run_training(root, workdir, overrides=None):
    return cli.main(
        processes.build_train_arguments(workdir, {"data.root": root} | (overrides or {}))
    )


def read_weights(workdir):
    return read_model(workdir / "model").weights


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder_dataset(tmp_path_factory.mktemp("rooms"))


@pytest.fixture(scope="module")
def finished_workdir(root, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished_workdir")
    assert run_training(root, workdir, {"profile_steps": 1}) == 0
    return workdir


@pytest.fixture
def workdir_copy(finished_workdir, tmp_path):
    return shutil.copytree(finished_workdir, tmp_path / "workdir_copy")


@pytest.mark.integration
def test_train_writes_model_metrics_and_logs(root, finished_workdir, tmp_path):
    metrics = json.loads((finished_workdir / "metrics.json").read_text())
    assert metrics["split"] == "held-out (the last 1 of 5)"
    assert {"abs_rel", "f_score"} <= metrics["stage1"].keys() & metrics["refiner"].keys()
    images = read_model(finished_workdir / "model").metadata.training_images
    assert (images.height, images.width) == factories.IMAGE_SIZE
    events = next(finished_workdir.glob("logs/stage1/events*")).read_bytes()
    assert b"loss/constraint" in events and b"PNG" in events
    assert list(finished_workdir.glob("logs/stage1/plugins/profile/*/*.xplane.pb"))

    arguments = [f"--config={CONFIG_DIRECTORY}/folder.py", "--config.data.root", str(root)]
    assert (
        cli.main(["evaluate", f"{finished_workdir}/model", *arguments, f"--json={tmp_path}/a.json"])
        == 0
    )
    assert json.loads((tmp_path / "a.json").read_text()) == metrics


@pytest.mark.integration
def test_separate_stages_resume_bit_identically(root, finished_workdir, tmp_path):
    assert run_training(root, tmp_path, {"stage1.steps": 3, "stage2.steps": 0}) == 0
    assert run_training(root, tmp_path, {"stage2.steps": 0}) == 0
    # The reference run also trained a refiner, so this shows that stage one stayed frozen.
    assert_same_weights(
        read_weights(tmp_path), {"stage1": read_weights(finished_workdir)["stage1"]}
    )
    assert run_training(root, tmp_path, {"stage1.steps": 0, "stage2.steps": 1}) == 0
    assert run_training(root, tmp_path) == 0
    assert_same_weights(read_weights(tmp_path), read_weights(finished_workdir))


@pytest.mark.integration
def test_finished_run_is_idempotent(root, finished_workdir, workdir_copy):
    for overrides in ({}, {"stage2.steps": 0}):
        assert run_training(root, workdir_copy, overrides) == 0
        assert_same_weights(read_weights(workdir_copy), read_weights(finished_workdir))


@pytest.mark.integration
def test_extending_stage1_discards_refiner(root, workdir_copy):
    assert run_training(root, workdir_copy, {"stage1.steps": 5, "stage2.steps": 0}) == 0
    assert read_weights(workdir_copy).keys() == {"stage1"}
    assert "refiner" not in json.loads((workdir_copy / "metrics.json").read_text())


@pytest.mark.integration
def test_resume_rejects_changed_settings(root, finished_workdir, workdir_copy, tmp_path, capsys):
    other_root = write_folder_dataset(tmp_path / "other", first_index=5)
    for overrides, message in (
        ({"stage1.learning_rate": 0.1}, "stage1.learning_rate was 0.001"),
        ({"stage2.batch_size": 1}, "stage2.batch_size was 2"),
        ({"data.root": other_root}, "training data differs in content"),
        ({"stage1.steps": 3}, "already at step 4"),
        ({"stage1.steps": 0, "init_from": finished_workdir / "model"}, "init_from was None"),
        ({"init_from": workdir_copy / "model"}, "would replace it"),
        ({"evaluation.region": "0,99,0,99"}, "Set a smaller region"),
    ):
        assert run_training(root, workdir_copy, overrides) == 1
        assert message in capsys.readouterr().err
    assert_same_weights(read_weights(workdir_copy), read_weights(finished_workdir))


@pytest.mark.integration
def test_train_keeps_model_without_checkpoints(root, workdir_copy, tmp_path, capsys):
    write_model(factories.create_random_model(), tmp_path / "model")
    other = shutil.copytree(workdir_copy, tmp_path / "other")
    shutil.rmtree(workdir_copy / "checkpoints/stage1")
    shutil.rmtree(next(other.glob("checkpoints/stage2*")))
    for workdir in (tmp_path, workdir_copy, other):
        assert run_training(root, workdir) == 1
        assert "would replace it" in capsys.readouterr().err


@pytest.mark.integration
def test_changed_stage1_weights_discard_refiner(root, tmp_path):
    source, overrides = tmp_path / "source", {"init_from": tmp_path / "source", "stage1.steps": 0}
    model = factories.create_random_model(refiner=False)
    write_model(model, source)
    assert run_training(root, tmp_path / "run", overrides) == 0
    assert "refiner" in read_weights(tmp_path / "run")
    model.weights["stage1"]["params"]["depth_head"]["bias"] += 1
    write_model(model, source)
    assert run_training(root, tmp_path / "run", overrides | {"stage2.steps": 0}) == 0
    assert_same_weights(read_weights(tmp_path / "run"), model.weights)


def test_train_rejects_locked_workdir(root, tmp_path, capsys):
    with filelock.FileLock(tmp_path / ".lock"):
        assert run_training(root, tmp_path) == 1
    assert "Another run is using" in capsys.readouterr().err


def test_train_keeps_foreign_config_file(root, tmp_path):
    (tmp_path / "config.json").write_text("foreign")
    assert run_training(root, tmp_path) == 1
    assert (tmp_path / "config.json").read_text() == "foreign"


@pytest.mark.integration
def test_history_records_config_and_versions(finished_workdir):
    launch = json.loads((finished_workdir / "history.jsonl").read_text())
    assert launch["config"]["stage1"]["steps"] == 4
    assert launch["versions"]["numpy"] == np.__version__


def test_train_rejects_inverted_boundary_labels(tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data")
    for index in range(5):
        save_array(root / f"boundaries/room{index}.png", ~render_test_room(index).boundary)
    assert run_training(root, tmp_path / "run") == 1
    assert "dark lines on white" in capsys.readouterr().err


@pytest.mark.integration
def test_zero_step_fine_tuning_equals_source(root, ray_model, tmp_path, capsys):
    overrides = {
        "init_from": ray_model,
        "model.size": "large",
        "stage1.steps": 0,
        "stage2.steps": 0,
    }
    assert run_training(root, tmp_path, overrides) == 1
    assert "fov_degrees" in capsys.readouterr().err
    assert run_training(root, tmp_path, overrides | {"data.fov_degrees": 65}) == 0
    source, result = (
        modot_jax.load(path)(render_test_room().image) for path in (ray_model, tmp_path / "model")
    )
    np.testing.assert_equal(vars(result), vars(source))


@pytest.mark.integration
def test_missing_boundary_labels_train_depth_only(ray_model, tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data", boundaries=False)
    overrides = {"init_from": ray_model, "data.fov_degrees": 65, "stage1.learning_rate": 0}
    assert run_training(root, tmp_path, overrides) == 0
    assert "training depth only" in capsys.readouterr().err
    source, model = read_model(ray_model), read_model(tmp_path / "model")
    assert model.metadata.depth == source.metadata.depth
    assert model.weights.keys() == {"stage1"}
    params = model.weights["stage1"]["params"]
    assert_same_weights(params, {name: source.weights["stage1"]["params"][name] for name in params})
    assert modot_jax.load(tmp_path / "model")(render_test_room().image).boundary is None


@pytest.mark.integration
def test_train_rejects_labels_above_max_depth(finished_workdir, tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data")
    for overrides, factor in (({"init_from": finished_workdir / "model"}, 5), ({}, 1000)):
        for index in range(5):
            save_array(root / f"depth/room{index}.npy", render_test_room(index).depth * factor)
        assert run_training(root, tmp_path / "run", overrides) == 1
        assert "exceed the model's maximum depth" in capsys.readouterr().err


@pytest.mark.integration
def test_diverged_run_saves_no_checkpoint(root, finished_workdir, tmp_path, capsys):
    model = read_model(finished_workdir / "model")
    model.weights["stage1"]["params"]["depth_head"]["bias"] = np.array([np.nan], np.float32)
    write_model(model, tmp_path / "source")
    assert (
        run_training(
            root, tmp_path / "run", {"init_from": tmp_path / "source", "checkpoint_every": 9}
        )
        == 1
    )
    assert "4 consecutive steps failed" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/checkpoints/*/[0-9]*"))


def test_out_of_memory_error_suggests_settings(root, tmp_path, capsys, monkeypatch):
    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr("modot_jax.training.loop._run_steps", raise_out_of_memory)
    assert run_training(root, tmp_path) == 1
    assert "microbatches" in capsys.readouterr().err


@pytest.mark.integration
def test_validation_saves_best_model_without_changing_weights(root, finished_workdir, tmp_path):
    data = shutil.copytree(root, tmp_path / "data")
    write_folder_dataset(data, 2, first_index=20)
    (tmp_path / "val.txt").write_text("room20\nroom21")
    overrides = {"data.val_list": tmp_path / "val.txt", "validate_every": 1}
    assert run_training(data, tmp_path, overrides) == 0
    assert_same_weights(read_weights(tmp_path), read_weights(finished_workdir))
    assert b"validation/abs_rel" in next(tmp_path.glob("logs/stage1/events*")).read_bytes()
    assert len(list(tmp_path.glob("best/*/model.json"))) == 2

    def evaluate_abs_rel(model):
        flags = [f"--config.data.root={data}", f"--config.data.val_list={tmp_path}/val.txt"]
        options = ["--split=val", "--no-flip", f"--json={tmp_path}/val.json"]
        assert cli.main(["evaluate", str(model), "--config=folder", *flags, *options]) == 0
        return json.loads((tmp_path / "val.json").read_text())["stage1"]["abs_rel"]

    record = json.loads((tmp_path / "best/stage1/validation.json").read_text())
    assert (
        record["metrics"]["abs_rel"]
        == evaluate_abs_rel(tmp_path / "best/stage1")
        <= evaluate_abs_rel(tmp_path / "model")
    )


@pytest.mark.integration
def test_unlabeled_batch_skips_no_steps(root, tmp_path):
    data = shutil.copytree(root, tmp_path / "data")
    # Three of the four training samples, so each epoch has a fully unlabeled batch.
    for index in (0, 1, 2):
        save_array(
            data / f"depth/room{index}.npy",
            np.full(factories.IMAGE_SIZE, [0, np.nan, 0][index], "f4"),
        )
        save_array(data / f"unknown/room{index}.png", np.ones(factories.IMAGE_SIZE, bool))
    assert run_training(data, tmp_path) == 0
    assert processes.read_logged_scalars(tmp_path, "skipped_steps", "stage1") == {4: 0}
    assert processes.read_logged_scalars(tmp_path, "skipped_steps", "stage2") == {2: 0}


@pytest.mark.integration
def test_adding_upsampler_keeps_stage1_weights(root, finished_workdir, tmp_path):
    overrides = {
        "init_from": finished_workdir / "model",
        "stage1.steps": 0,
        "stage2.average_steps": 5,
    }
    overrides |= {"model.learned_upsampler": True}
    assert run_training(root, tmp_path, overrides) == 0
    model = read_model(tmp_path / "model")
    assert (
        run_training(root, tmp_path, overrides | {"stage2.steps": 0, "stage2.average_steps": 0})
        == 0
    )
    assert_same_weights(read_weights(tmp_path), model.weights)
    assert model.metadata.has_upsampler and "upsampler" in model.weights["refiner"]["params"]
    assert_same_weights(model.weights["stage1"], read_weights(finished_workdir)["stage1"])
    assert modot_jax.load(tmp_path / "model")(render_test_room().image).depth.min() > 0

    export_arguments = ["export", str(tmp_path / "model"), f"--output={tmp_path}/a.pth"]
    assert cli.main(export_arguments) == 1 and cli.main([*export_arguments, "--no-refine"]) == 0
