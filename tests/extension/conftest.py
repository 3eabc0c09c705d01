import sys

import numpy as np
import pytest

from modot_jax.data.synthetic.render import render_room
from modot_jax.registry import DATASETS, ENCODERS, LOSSES
from tests.extension.examples import extract_example


@pytest.fixture(autouse=True)
def isolated_registries(monkeypatch):
    for registry in (DATASETS, ENCODERS, LOSSES):
        monkeypatch.setattr(registry, "custom", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    """The manual's my_config.py, in a working directory that has its dataset."""
    monkeypatch.chdir(tmp_path)
    for split_index, (split, count) in enumerate({"train": 4, "test": 2}.items()):
        (directory := tmp_path / "data/npz" / split).mkdir(parents=True)
        for index in range(count):
            room = render_room("room", (split_index, index), 32, 48)
            depth = np.round(1000 * room.depth).astype(np.uint16)
            np.savez(
                directory / f"{index}.npz", image=room.image, depth=depth, boundary=room.boundary
            )
    path = tmp_path / "my_config.py"
    path.write_text(extract_example(path.name))
    return path
