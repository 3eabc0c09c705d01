"""The steps and inference lower for accelerators, on a machine that has none."""

import jax
import pytest

from benchmarks.workloads import load_preset, trace_inference, trace_step
from modot_jax.ops.backend import Backend, use_backend
from modot_jax.training.sharding import DataParallelSharding


@pytest.mark.integration
@pytest.mark.parametrize(("platform", "target"), [("gpu", "cuda"), ("tpu", "tpu")])
@pytest.mark.parametrize("program", ["stage1", "stage2", "inference"])
def test_program_lowers_with_bfloat16_convolutions(platform, target, program, monkeypatch):
    monkeypatch.delattr(jax.export, "export")  # It rejects cuDNN's attention.
    sharding = DataParallelSharding.from_batch_size(1)
    with use_backend(Backend(platform)):
        if program == "inference":
            traced = trace_inference("nano", "bfloat16", (45, 70), ("refiner",), sharding)
        else:
            config = load_preset("ob_future", {"model.size": "nano"})
            traced = trace_step(config, program, (45, 70), sharding)
        text = traced.lower(lowering_platforms=(target,)).as_text()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    bfloat16_convolutions = [line for line in convolutions if line.endswith("xbf16>")]
    assert len(bfloat16_convolutions) > len(convolutions) / 2
    assert all("HIGHEST" in line for line in convolutions if line not in bfloat16_convolutions)
    assert ("optimization_barrier" in text) == (platform == "gpu")
