"""Backend dispatch is confined to `ops`, and is part of every cache key."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import modot_jax
from modot_jax import ops, trace_cache
from modot_jax.ops.backend import detect_backend, use_backend
from tests.backends import BACKENDS
from tests.factories import run_cli


def test_model_code_does_not_read_the_platform():
    paths = list((Path(modot_jax.__file__).parent / "models").glob("*.py"))
    pattern = re.compile(r"default_backend|\.platform\b|select_implementation|custom_vjp|cpu_|gpu_")
    assert len(paths) > 5 and not [path.name for path in paths if pattern.search(path.read_text())]


def test_jit_retraces_for_each_backend():
    x, table = np.zeros((1, 7, 7, 32), "f4"), np.zeros((169, 1), "f4")
    attend = jax.jit(lambda x: ops.window_attention(x, x, x, table, shifted=True))
    programs = set()
    for name in ("reference", "cpu", "gpu"):
        with use_backend(BACKENDS[name]):
            programs.add(attend.lower(x).as_text())
    assert len(programs) == 3


def test_trace_cache_has_one_entry_for_each_backend(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "get_cache_directory", lambda: tmp_path)
    results = []
    for name, value in [("gpu", b"first"), ("cudnn", b"second"), ("gpu", b"third")]:
        with use_backend(BACKENDS[name]):
            results.append(trace_cache.get_or_compute("key", lambda value=value: value))
    assert results == [b"first", b"second", b"first"]


@pytest.mark.parametrize(
    ("capability", "dtype"), [("7.5", "float32"), ("8.6", "bfloat16"), ("12.0", "bfloat16")]
)
def test_gpu_before_ampere_computes_in_float32(capability, dtype, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(
            jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)]
        )
        backend = detect_backend.__wrapped__()
    with use_backend(backend):
        x = np.zeros((1, 4, 4, 8), ops.get_activation_dtype("bfloat16"))
        program = jax.jit(ops.convolve).lower(x, np.zeros((3, 3, 8, 8), "bfloat16")).as_text()
    (convolution,) = (line for line in program.splitlines() if "stablehlo.convolution" in line)
    assert convolution.endswith({"float32": "xf32>", "bfloat16": "xbf16>"}[dtype])


@pytest.mark.parametrize(
    ("backend", "dtype", "expected_calls"),
    [("cudnn", "bfloat16", ["cudnn"]), ("cudnn", "float32", []), ("gpu", "bfloat16", [])],
)
def test_cudnn_dispatch_requires_bfloat16(backend, dtype, expected_calls, monkeypatch):
    calls = []

    def record_call(query, *_, implementation):
        calls.append(implementation)
        return query

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_call)
    x, table = np.zeros((1, 2, 2, 32), dtype), np.zeros((169, 1), "f4")
    with use_backend(BACKENDS[backend]):
        ops.window_attention.trace(x, x, x, table, shifted=False)
    assert calls == expected_calls


def test_train_rejects_cudnn_attention_in_float32(tmp_path, capsys):
    options = "--config.attention=cudnn", "--config.precision=float32"
    with use_backend(BACKENDS["gpu"]):
        assert run_cli("train", "--config=demo", "--workdir", tmp_path, *options) != 0
    assert "attention=cudnn needs precision=bfloat16" in capsys.readouterr().err


_SHARDED_NORMALIZATION = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from modot_jax import ops
from modot_jax.ops.backend import Backend, use_backend

jax.config.update("jax_num_cpu_devices", 4)
sharding = NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec("batch"))
x = jax.device_put(np.ones((4, 6, 6, 8), "bfloat16"), sharding)

def compute_loss(parameters, x):
    y = ops.layer_norm(ops.batch_norm(x, *parameters, True)[0], *parameters)
    return (y.astype("float32") ** 3).sum()

with use_backend(Backend("gpu", has_multiple_devices=True)):
    print(jax.jit(jax.grad(compute_loss)).lower((np.ones(8, "f4"),) * 2, x).compile().as_text())
"""


def test_sharded_gpu_normalization_needs_no_all_gather():
    command = [sys.executable, "-c", _SHARDED_NORMALIZATION]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    program = subprocess.check_output(command, env=environment, text=True)
    assert "all-reduce" in program and "all-gather" not in program
