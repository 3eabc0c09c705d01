import json
import os
import subprocess
import sys

import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.input_pipeline import TrainingTransform, iterate_training_batches
from modot_jax.data.splits import open_for_training, open_split
from modot_jax.errors import InputError
from tests.factories import (
    METRIC_DEPTH,
    render_test_room,
    run_cli,
    save_array,
    write_folder_dataset,
    write_hypersim,
)


def run_pack(root, layout, output):
    """Returns the configs of the source dataset and of the packed one."""
    assert run_cli("data", "pack", root, "--layout", layout, "--output", output) == 0
    return DataConfig(layout=layout, root=str(root)), DataConfig(layout="packed", root=str(output))


def test_packed_dataset_yields_identical_batches(tmp_path):
    root = write_folder_dataset(tmp_path / "source", 4)
    small_sample = render_test_room(9, (20, 30))
    save_array(root / "images/a.jpg", small_sample.image)
    save_array(root / "depth/a.npy", small_sample.depth)
    save_array(root / "boundaries/a.png", small_sample.boundary)
    save_array(root / "unknown/a.png", np.eye(20, 30, dtype=bool))
    source, packed = map(open_for_training, run_pack(root, "folder", tmp_path / "packed"))
    assert (packed.test.split, packed.val) == (source.test.split, None)
    transform = TrainingTransform((24, 32), "planar", METRIC_DEPTH)
    expected, actual = (
        list(iterate_training_batches(splits.train, transform, 2, 0, range(5), worker_count))
        for splits, worker_count in ((source, 0), (packed, 1))
    )
    np.testing.assert_equal(actual, expected)


def test_pack_preserves_every_sample_field(tmp_path):
    root = write_hypersim(tmp_path / "raw", {"train": 1, "val": 1, "test": 2})
    source, packed = run_pack(root, "hypersim", tmp_path / "packed")
    for split in ("train", "val", "test"):
        expected, actual = open_split(source, split), open_split(packed, split)
        assert (actual.layout, actual.depth_kind, len(actual)) == ("hypersim", "ray", len(expected))
        np.testing.assert_equal(vars(actual[-1]), vars(expected[-1]))

    script = (
        "import sys, tensorflow_datasets as tfds; "
        "print(tfds.builder_from_directory(sys.argv[1]).as_data_source('test')[1]['image'].shape); "
        "assert 'tensorflow' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script, packed.root], capture_output=True)
    assert result.returncode == 0 and b"(32, 48, 3)" in result.stdout


def test_failed_pack_leaves_no_output(tmp_path):
    root, output = write_folder_dataset(tmp_path / "source", 3), tmp_path / "packed"
    (root / "depth/room1.npy").write_text("not an array")
    assert run_cli("data", "pack", root, "--output", output) == 1
    assert list(tmp_path.iterdir()) == [root]


def test_existing_output_corrupt_shard_and_newer_version_are_rejected(tmp_path):
    root, output = write_folder_dataset(tmp_path / "source", 3), tmp_path / "packed"
    _, config = run_pack(root, "folder", output)
    assert run_cli("data", "pack", root, "--output", output) == 1
    shard = next(output.glob("*train.array_record*"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match="Cannot read record 0 of the train split"):
        open_split(config, "train")[0]
    metadata = json.loads((output / "modot.json").read_text())
    (output / "modot.json").write_text(json.dumps(metadata | {"format_version": 99}))
    with pytest.raises(InputError, match="newer modot-jax"):
        open_split(config, "train")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_pack_preserves_non_utf8_names(tmp_path):
    sample, names = render_test_room(), [os.fsdecode(b"caf\xe9%d" % index) for index in range(2)]
    for name in names:
        save_array(tmp_path / f"data/images/{name}.png", sample.image)
        save_array(tmp_path / f"data/depth/{name}.npy", sample.depth)
    assert run_cli("data", "pack", tmp_path / "data", "--output", tmp_path / "out") == 0
    dataset = open_split(DataConfig(layout="packed", root=str(tmp_path / "out")), "train")
    assert dataset[0].name == names[0]
