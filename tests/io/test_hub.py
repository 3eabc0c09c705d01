"""Resolution of local paths and hf:// sources. The Hugging Face download function is mocked."""

import dataclasses
import json

import httpx2
import pytest
from huggingface_hub.errors import EntryNotFoundError

from modot_jax.config.schema import Config
from modot_jax.errors import InputError
from modot_jax.geometry import DepthFormat
from modot_jax.io.hub import resolve_source
from modot_jax.io.serialization import serialize_record
from modot_jax.models.config import ARCHITECTURES
from modot_jax.training.resume import check_settings_unchanged, has_same_score_settings
from modot_jax.weights.model_io import MODEL_SCHEMA, read_model
from modot_jax.weights.pretrained import read_pretrained_encoder

READERS = [read_model, lambda source: read_pretrained_encoder(source, ARCHITECTURES["tiny"])]


@pytest.fixture
def requests(ray_model, tmp_path, monkeypatch):
    """Serves the files of `ray_model` from any repository, and records each request."""
    recorded = []

    def download_file(repository_id, name, revision=None):
        recorded.append((repository_id, name, revision))
        if not (ray_model / name).exists():
            raise EntryNotFoundError(name)
        return str(ray_model / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    monkeypatch.chdir(tmp_path)
    return recorded


@pytest.mark.parametrize("read", READERS)
def test_missing_path_is_not_sent_to_the_hub(requests, read):
    with pytest.raises(InputError, match=r"does not exist.*use hf://models/hypersim"):
        read("models/hypersim")
    with pytest.raises(InputError, match="must be hf://owner/name"):
        read("hf://hypersim")
    assert not requests


def test_model_files_come_from_one_commit(requests, ray_model):
    assert read_model("hf://owner/name").metadata.depth.kind == "ray"
    assert requests == [
        ("owner/name", "model.json", None),
        ("owner/name", "weights.safetensors", ray_model.name),
    ]


def test_next_file_set_is_used_if_one_is_absent(requests, ray_model):
    assert resolve_source("hf://owner/name", ["absent"], ["model.json"]) == ray_model


def test_default_encoder_is_downloaded(requests):
    with pytest.raises(InputError, match="Cannot download hf://timm/swin_tiny"):
        read_pretrained_encoder("imagenet", ARCHITECTURES["tiny"])
    assert [name for _, name, _ in requests] == ["model.safetensors", "pytorch_model.bin"]


@pytest.mark.parametrize("read", READERS)
def test_interrupted_download_is_an_input_error(monkeypatch, read):
    def download_file(*_, revision):
        raise httpx2.RemoteProtocolError("peer closed connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    with pytest.raises(InputError, match=r"Cannot download hf://owner/name: .*peer closed"):
        read("hf://owner/name")


@pytest.mark.parametrize("name", ["init_from", "model.pretrained"])
def test_stored_name_without_prefix_resumes(name):
    recorded = {
        name: "owner/name",
        "depth format": serialize_record(DepthFormat(1, "planar", 0.1, 10), MODEL_SCHEMA),
        "network": serialize_record(ARCHITECTURES["nano"], MODEL_SCHEMA),
    }
    check_settings_unchanged(recorded, {name: "hf://owner/name"}, "stage1")
    with pytest.raises(InputError, match=f"{name} was owner/name"):
        check_settings_unchanged(recorded, {name: "hf://owner/other"}, "stage1")


def test_finished_sweep_run_without_prefix_is_kept():
    stored = json.loads(json.dumps(dataclasses.asdict(Config(init_from="owner/name"))))
    assert has_same_score_settings(stored, Config(init_from="hf://owner/name"))
