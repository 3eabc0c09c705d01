import dataclasses

import pytest

from modot_jax import InputError
from modot_jax.io.serialization import parse_record, serialize_record


@dataclasses.dataclass(frozen=True)
class Size:
    height: int
    strides: tuple[int, int] = (1, 1)
    unstored_field: str = "default"


@dataclasses.dataclass(frozen=True)
class Metadata:
    size: Size | None


SCHEMA = {Metadata: {"shape": "size"}, Size: {"rows": "height", "steps": "strides"}}


def test_serialize_record_writes_only_stored_keys():
    stored = serialize_record(Metadata(Size(3, (2, 4), "changed")), SCHEMA)
    assert stored == {"shape": {"rows": 3, "steps": [2, 4]}}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [({"rows": 3, "steps": [2, 4]}, Size(3, (2, 4))), ({"rows": 3}, Size(3))],
)
def test_parse_record_maps_stored_keys_and_applies_defaults(stored, expected):
    assert parse_record(Metadata, {"shape": stored}, "file", SCHEMA) == Metadata(expected)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"height": 3}, "file.shape has no field 'height'"),
        ({}, "file.shape is missing the required keys rows"),
        ({"rows": "3"}, "file.shape.rows must be"),
    ],
)
def test_parse_record_errors_name_stored_keys(stored, message):
    with pytest.raises(InputError, match=message):
        parse_record(Metadata, {"shape": stored}, "file", SCHEMA)
