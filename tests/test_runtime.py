"""Process-wide settings: heap tuning, GPU preallocation and the compilation cache."""

import os
import platform
import subprocess
import sys
import types

import jax
import pytest

from modot_jax import runtime
from tests.factories import run_cli

# At 512x768, XLA's scratch memory exceeds the 64 MB limit of a per-thread glibc arena.
COUNT_PAGE_FAULTS = """
import resource, statistics, sys, numpy as np, modot_jax
modot_jax.configure_process()
predictor, image = modot_jax.load(sys.argv[1]), np.zeros((512, 768, 3), np.uint8)
def count_page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    predictor(image)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(statistics.median([count_page_faults() for _ in range(7)][2:]))
"""


@pytest.mark.integration
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is tuned")
def test_repeated_cpu_predictions_cause_few_page_faults(ray_model):
    output = subprocess.check_output(
        [sys.executable, "-c", COUNT_PAGE_FAULTS, ray_model],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    assert int(output) < 3000


CHECK_HOST_SETTINGS = """
import ctypes, os, sys, jax
libraries, open_library = [], ctypes.CDLL
before = dict(jax.config.values), dict(os.environ)
import modot_jax.inference.predictor
ctypes.CDLL = lambda name, *args, **kw: libraries.append(name) or open_library(name, *args, **kw)
modot_jax.load(sys.argv[1])
assert None not in libraries, "load opened libc"
assert {name: jax.config.values[name] for name in before[0]} == before[0]
assert not [name for name in os.environ.keys() - before[1].keys() if name.startswith("XLA_")]
"""
# JAX reads XLA_PYTHON_CLIENT_PREALLOCATE when it creates its backends.
PRINT_PREALLOCATION = """
import os, modot_jax
from jax._src import xla_bridge
create_backend = xla_bridge._init_backend
def print_and_create_backend(platform):
    print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
    return create_backend(platform)
xla_bridge._init_backend = print_and_create_backend
modot_jax.configure_process()
"""


def run_script(script, *arguments):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_"))}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(
        command, env=environment | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True
    )


def test_load_leaves_host_settings_unchanged(ray_model):
    result = run_script(CHECK_HOST_SETTINGS, ray_model)
    assert result.returncode == 0, result.stderr


def test_configure_process_disables_preallocation_before_backend_init():
    result = run_script(PRINT_PREALLOCATION)
    assert result.stdout.split() == ["false"], result.stderr


@pytest.mark.parametrize(
    "command_line", ["predict absent absent.png --output out", "evaluate absent --config folder"]
)
def test_inference_commands_configure_the_process(tmp_path, monkeypatch, command_line):
    calls = []
    monkeypatch.setattr(runtime, "configure_runtime", lambda **options: calls.append(options))
    monkeypatch.chdir(tmp_path)
    assert run_cli(*command_line.split()) == 1
    assert calls == [{"preallocate_gpu_memory": False}]


@pytest.mark.parametrize(
    ("backend", "process_count", "is_cached"),
    [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)],
)
@pytest.mark.parametrize("user_directory", [None, "cache"])
def test_compilation_cache_is_disabled_for_multiprocess_gpu(
    monkeypatch, backend, process_count, is_cached, user_directory
):
    values = {"jax_compilation_cache_dir": user_directory}
    monkeypatch.setattr(
        jax, "config", types.SimpleNamespace(values=values, update=values.__setitem__)
    )
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "process_count", lambda: process_count)
    runtime.configure_runtime.__wrapped__()
    assert bool(values["jax_compilation_cache_dir"]) == is_cached
