"""Conversion from an image's embedded color space to sRGB."""

import functools
import io
import itertools
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from modot_jax.errors import InputError

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_ICC_COLOR_SPACE = slice(16, 20)  # The byte range in the ICC header.
_MODE_BY_COLOR_SPACE = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
# ITU-T H.273 code points, which HEIF's nclx box stores instead of an ICC profile.
_HDR_TRANSFER_FUNCTIONS = {16: "PQ", 18: "HLG"}
_WIDE_GAMUT_PRIMARIES = {  # x and y of red, green and blue.
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020.
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3.
}
_D65_WHITE_POINT = (0.3127, 0.3290)


def convert_to_srgb(image: Image.Image, name: object) -> Image.Image:
    """Returns an 8-bit sRGB image in mode RGB. An untagged image is assumed to be sRGB."""
    if profile := image.info.get("icc_profile") or _build_nclx_profile(image, name):
        from PIL import ImageCms

        try:
            transform = _build_transform(profile, image.mode)
        except (ImageCms.PyCMSError, OSError) as error:
            raise InputError(
                f"Cannot apply the ICC profile of {name}: {error}. Save it as sRGB."
            ) from error
        if transform:
            return transform.apply(image.convert(transform.input_mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=32)
def _build_transform(profile: bytes, image_mode: str) -> "ImageCmsTransform | None":
    """Returns None if the profile is equivalent to sRGB, or does not match the image mode."""
    from PIL import ImageCms

    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = _MODE_BY_COLOR_SPACE.get(profile[_ICC_COLOR_SPACE])
    # Editors keep the stale ICC profile after a mode conversion, and viewers ignore it.
    if mode is None or (mode == "CMYK") != (image_mode == "CMYK"):
        return None
    if mode == "L" and Image.getmodebase(image_mode) != "L":
        return None
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode == "CMYK":
        return transform
    colors = np.array([list(itertools.product(range(0, 256, 17), repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None


def _build_nclx_profile(image: Image.Image, name: object) -> bytes | None:
    nclx = image.info.get("nclx_profile", {})
    if transfer := _HDR_TRANSFER_FUNCTIONS.get(nclx.get("transfer_characteristics")):
        raise InputError(f"{name} is an HDR image ({transfer}). Tone-map it to sRGB.")
    primaries = _WIDE_GAMUT_PRIMARIES.get(nclx.get("color_primaries"))
    return _build_rgb_profile(primaries) if primaries else None


@functools.cache
def _build_rgb_profile(primaries: tuple[float, ...]) -> bytes:
    """Returns an ICC profile with these primaries and sRGB's white point and transfer function."""
    import imagecodecs

    encoded = np.linspace(0, 1, 1024, dtype=np.float32)
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return imagecodecs.cms_profile(
        "rgb", whitepoint=_D65_WHITE_POINT, primaries=primaries, transferfunction=linear
    )
