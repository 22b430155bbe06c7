import io
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from ml_backend.errors import InputError, TooLargeError
from ml_backend.formats.images import IMAGE_FORMATS, pil_image_to_rgb, read_image, read_image_size
from ml_backend.formats.pillow_limit import bypass_pillow_pixel_limit
from tests.support.synthetic_image import encode_image

UPRIGHT_PIXELS = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)
PIXELS_BY_ORIENTATION = {
    1: UPRIGHT_PIXELS,
    2: UPRIGHT_PIXELS[:, ::-1],
    3: UPRIGHT_PIXELS[::-1, ::-1],
    4: UPRIGHT_PIXELS[::-1],
    5: UPRIGHT_PIXELS.T,
    6: UPRIGHT_PIXELS.T[::-1],
    7: UPRIGHT_PIXELS.T[::-1, ::-1],
    8: UPRIGHT_PIXELS.T[:, ::-1],
}


def encode_and_read(image, image_format="PNG"):
    return read_image(io.BytesIO(encode_image(image, image_format)))


def build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def encode_with_ignored_orientation(case):
    image = Image.fromarray(UPRIGHT_PIXELS)
    if case == "chunk_after_pixels":
        content, chunk = encode_image(image), b"eXIf" + build_exif(6).tobytes().removeprefix(b"Exif\0\0")
        return content[:-12] + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + content[-12:]
    if case == "xmp":
        return encode_image(image, "JPEG", xmp=b'<rdf:Description tiff:Orientation="6"/>')
    if case == "webp":
        return encode_image(image, "WEBP", exif=build_exif(6))
    return encode_image(image, "JPEG", exif=b"Exif\0\0garbled")


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", PIXELS_BY_ORIENTATION)
def test_read_image_applies_exif_orientation(orientation, image_format):
    image = Image.fromarray(PIXELS_BY_ORIENTATION[orientation])
    content = encode_image(image, image_format, exif=build_exif(orientation))
    assert (read_image(io.BytesIO(content)) == UPRIGHT_PIXELS[..., None]).all()
    assert read_image_size(io.BytesIO(content)) == (3, 2)


@pytest.mark.parametrize("case", ["chunk_after_pixels", "xmp", "webp", "corrupt_exif"])
def test_orientation_is_ignored_where_chromium_ignores_it(case):
    content = encode_with_ignored_orientation(case)
    assert read_image(io.BytesIO(content)).shape == (2, 3, 3)
    assert read_image_size(io.BytesIO(content)) == (3, 2)
    assert pil_image_to_rgb(Image.open(io.BytesIO(content))).shape == (2, 3, 3)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_pil_image_to_rgb_matches_read_image(orientation, image_format):
    content = encode_image(Image.fromarray(UPRIGHT_PIXELS), image_format, exif=build_exif(orientation))
    expected_pixels = read_image(io.BytesIO(content))
    image = Image.open(io.BytesIO(content))
    assert np.array_equal(pil_image_to_rgb(image), expected_pixels)
    assert np.array_equal(pil_image_to_rgb(image), expected_pixels), "second call, on the loaded image"


def test_pil_image_to_rgb_rejects_truncated_file():
    with pytest.raises(InputError, match="truncated"):
        pil_image_to_rgb(Image.open(io.BytesIO(encode_image(Image.effect_noise((64, 64), 50))[:500])))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_read_image_returns_declared_size_or_rejects_corrupt_file(image_format):
    rng, trial_count, rejected_count = np.random.default_rng(0), 150, 0
    original = encode_image(Image.fromarray(UPRIGHT_PIXELS).convert("RGB"), image_format, exif=build_exif(6))
    for trial in range(trial_count):
        content = bytearray(original if trial % 4 else original[: rng.integers(1, len(original))])
        content[rng.integers(min(len(content), 350))] = rng.integers(256)
        try:
            assert read_image(io.BytesIO(content), 10_000).shape[1::-1] == read_image_size(io.BytesIO(content))
        except InputError:
            rejected_count += 1
    assert 0 < rejected_count < trial_count


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("L", "GIF"), ("P", "PNG"), ("LA", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("RGB", "BMP")],
)
def test_read_image_converts_every_mode_to_rgb(mode, image_format):
    pixels = encode_and_read(Image.fromarray(UPRIGHT_PIXELS).convert(mode), image_format)
    assert pixels.shape == (2, 3, 3)
    assert (pixels == UPRIGHT_PIXELS[..., None]).all()


def test_read_image_rejects_too_many_pixels_from_header():
    header = encode_image(Image.new("1", (20_000, 10_000)))[:200]
    with pytest.raises(TooLargeError, match="20000 x 10000"):
        read_image(io.BytesIO(header))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pillow_limit", [2, 4])  # for 6 pixels, Pillow raises at 2 and warns at 4
@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_read_image_ignores_pillow_limit_without_changing_it(monkeypatch, image_format, pillow_limit):
    content = encode_image(Image.fromarray(UPRIGHT_PIXELS), image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    with ThreadPoolExecutor(4) as executor:
        shapes = set(executor.map(lambda _: read_image(io.BytesIO(content)).shape, range(8)))
    assert shapes == {(2, 3, 3)}
    assert pillow_limit == Image.MAX_IMAGE_PIXELS
    with pytest.raises((Image.DecompressionBombError, Image.DecompressionBombWarning)):
        Image.open(io.BytesIO(content))


def test_bypass_pillow_pixel_limit_does_not_affect_other_threads(monkeypatch):
    content = encode_image(Image.fromarray(UPRIGHT_PIXELS))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2)
    expected_check = Image._decompression_bomb_check
    with bypass_pillow_pixel_limit(), ThreadPoolExecutor(1) as executor:
        executor.submit(read_image, io.BytesIO(content)).result()
        assert isinstance(executor.submit(Image.open, io.BytesIO(content)).exception(), Image.DecompressionBombError)
        assert Image.open(io.BytesIO(content)).size == (3, 2)
    assert Image._decompression_bomb_check is expected_check
