import pytest
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import IFDRational

from modot_jax.io.exif import parse_exif_camera
from modot_jax.io.intrinsics import CameraError

PHONE = {Tag.FocalLengthIn35mmFilm: 28}
CANON_APS_C = {Tag.FocalLength: 18, Tag.FocalPlaneXResolution: IFDRational(5184000, 905)}
COMPACT = {Tag.FocalLength: 5, Tag.FocalPlaneXResolution: 4000, Tag.FocalPlaneResolutionUnit: 3}
FULL_FRAME = COMPACT | {Tag.FocalLength: 36, Tag.FocalPlaneXResolution: IFDRational(5000, 3)}


def add_size_tags(tags, height, width):
    return tags | {Tag.ExifImageHeight: height, Tag.ExifImageWidth: width}


@pytest.mark.parametrize(
    ("tags", "size", "expected_focal_px"),
    [
        (PHONE, (480, 640), 517.7),
        (add_size_tags(PHONE, 3024, 4032), (640, 480), 517.7),
        (add_size_tags(CANON_APS_C, 3456, 5184), (3456, 5184), 4059.3),
        (add_size_tags(CANON_APS_C, 3456, 5184), (1296, 864), 1014.8),
        (add_size_tags(COMPACT, 1800, 2400), (120, 160), 133.3),
        (add_size_tags(FULL_FRAME, 4000, 6000), (4000, 6000), 6000),
    ],
)
def test_consistent_tags_give_focal_length(tags, size, expected_focal_px):
    assert parse_exif_camera(tags, size).fx == pytest.approx(expected_focal_px, abs=0.1)


@pytest.mark.parametrize(
    ("tags", "size", "cause"),
    [
        (add_size_tags(COMPACT, 120, 160), (120, 160), "sensor width of 0.4 mm"),
        (add_size_tags(CANON_APS_C, 864, 1296), (864, 1296), "sensor width of 5.7 mm"),
        (add_size_tags(CANON_APS_C, 864, 1296), (432, 648), "sensor width of 5.7 mm"),
        (add_size_tags(FULL_FRAME, 1000, 1500), (1000, 1500), "sensor width of 9 mm"),
        (add_size_tags(PHONE, 480, 640), (240, 240), "was cropped"),
        (add_size_tags(PHONE, 480, 640), (320, 480), "was cropped"),
        (add_size_tags(PHONE, 240, 240), (240, 240), "may be cropped"),
        (PHONE, (240, 240), "may be cropped"),
        ({Tag.FocalLengthIn35mmFilm: 48388}, (480, 640), "field of view"),
        ({Tag.FocalLength: 6}, (480, 640), "no sensor size"),
    ],
)
def test_stale_tags_are_rejected(tags, size, cause):
    with pytest.raises(CameraError, match=cause):
        parse_exif_camera(tags, size)


@pytest.mark.parametrize("value", [0, "text", (1, 2), IFDRational(1, 0)])
def test_malformed_focal_length_returns_none(value):
    tags = dict.fromkeys((Tag.FocalLength, Tag.FocalLengthIn35mmFilm), value)
    assert parse_exif_camera(tags, (480, 640)) is None
