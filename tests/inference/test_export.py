"""`modot export` to StableHLO."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax.export
import numpy as np
import pytest
from PIL import Image

from modot_jax.geometry import DepthFormat
from modot_jax.inference.predictor import Predictor
from modot_jax.weights.model_io import write_model
from tests.factories import create_random_model, render_test_room, run_cli

MANUAL_PATH = Path(__file__).parents[2] / "docs/prediction.md"
INTRINSICS = (120, 125, 50, 33)
CHECK_SCRIPT = f"""
import sys

np.savez("result.npz", depth=depth, boundary=boundary, corrected=predict(image, {INTRINSICS})[0])
program = jax.export.deserialize((directory / "32x48.stablehlo").read_bytes())
assert program.platforms == ("cpu", "cuda", "tpu")
assert not {{"flax", "modot_jax"}} & set(sys.modules)
try:
    program.call(weights, image[None])
except ValueError as error:
    print(error)
"""


def test_export_defaults_to_working_sizes(ray_model, tmp_path, capsys, monkeypatch):
    program = mock.Mock(serialize=lambda: b"")
    monkeypatch.setattr(jax.export, "export", lambda *_, **__: lambda *_: program)
    assert run_cli("export", ray_model, "--output", tmp_path / "out") == 0
    metadata = json.loads((tmp_path / "out/export.json").read_text())
    assert metadata["sizes"] == metadata["working_sizes"]
    assert len(list(tmp_path.glob("out/*.stablehlo"))) == 9
    assert metadata["usage"] in capsys.readouterr().out and "32x48" in metadata["usage"]


@pytest.mark.integration
def test_documented_example_reproduces_predictor(tmp_path):
    model = create_random_model(DepthFormat(3.05, "ray", 0.06, 4.0))
    write_model(model, tmp_path / "model")
    command = ["export", tmp_path / "model", "--output", tmp_path / "exported", "--size=32x48"]
    assert run_cli(*command) == 0
    image = render_test_room(0, (66, 100)).image
    with (tmp_path / "image.jpg").open("wb") as file:
        Image.fromarray(image).save(file, "PNG")  # Lossless, under the name that the manual uses.
    section = MANUAL_PATH.read_text(encoding="utf-8").partition("## Exported programs")[2]
    example = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[-1]
    output = subprocess.check_output(
        [sys.executable, "-c", example + CHECK_SCRIPT], cwd=tmp_path, text=True
    )
    assert "(1, 32, 48, 3)" in output

    predictor, actual = Predictor(model), np.load(tmp_path / "result.npz")
    expected = predictor(image)
    assert not np.allclose(expected.depth, predictor(image, sharpen=False).depth, rtol=1e-3)
    np.testing.assert_allclose(actual["boundary"], expected.boundary, rtol=1e-4)
    corrected = predictor(image, intrinsics=INTRINSICS)
    for name, prediction in (("depth", expected), ("corrected", corrected)):
        # Rounding may assign a pixel that lies exactly on a discontinuity to the other surface.
        assert np.isclose(actual[name], prediction.depth, rtol=1e-4).mean() > 0.999, name
