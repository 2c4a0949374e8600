"""A picture as people save it is decoded to what they see, and any other file is refused with the cause."""

import base64
import io
import json
import re
import struct
import subprocess
import sys
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from kobento import BadRequestError
from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.pictures.decoding import PictureFile
from kobento.engine.requests import Picture
from kobento.pictures import data_url
from tests import support
from tests.pictures import seeing
from tests.pictures.damaged import bombs, decoded, jpeg_that_says, png, tiff
from tests.pictures.seeing import picture, request, saved, shows, url_of

COLOURED = picture(1, 64, 48)
GREY = COLOURED.convert("L")
SHADES = np.asarray(GREY)
HIDDEN = np.broadcast_to(np.arange(64) < 32, (48, 64))  # the left half
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
ORIENTATION = 0x0112
LOSSY = 6  # a mean error, of 255. A picture that is turned or mirrored is off by more than 40.


def error(found, expected):
    assert (found.mode, found.size) == ("RGB", expected.size)
    return np.abs(np.asarray(found, int) - np.asarray(expected.convert("RGB"), int)).mean()


def half_white(image):
    return Image.fromarray(np.where(HIDDEN[..., None], 255, np.asarray(image.convert("RGB"))).astype(np.uint8))


def opened(content):
    return Image.open(io.BytesIO(content))


def rows_of(array):
    """A PNG's rows, each of which starts with its filter."""
    return b"".join(b"\0" + row.tobytes() for row in array)


def packed(values, bits):
    """Each row's values, in so many bits each."""
    each = values[..., None] >> np.arange(bits)[::-1] & 1
    return np.packbits(each.reshape(len(values), -1).astype(np.uint8), axis=1)


MODES = {
    "JPEG": "L RGB CMYK YCbCr",
    "PNG": "1 L LA P RGB RGBA",
    "WEBP": "L RGB RGBA",
    "GIF": "1 L P",
    "BMP": "1 L P RGB RGBA",
    "TIFF": "1 L LA P PA RGB RGBA CMYK",
}


@pytest.mark.parametrize(("format", "mode"), [(format, mode) for format in MODES for mode in MODES[format].split()])
def test_every_format_in_every_mode(format, mode):
    image = COLOURED.convert("P").convert(mode) if mode == "PA" else COLOURED.convert(mode)
    assert error(decoded(saved(image, format, lossless=True)), image) <= (LOSSY if format == "JPEG" else 0)
    assert error(decoded(data_url(image)), image) == 0


@pytest.mark.parametrize("compression", ["tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg", "group4"])
def test_a_compressed_tiff(compression):
    image = COLOURED.convert("1" if compression == "group4" else "RGB")
    assert error(decoded(saved(image, "TIFF", compression=compression)), image) <= LOSSY * (compression == "jpeg")


def test_a_progressive_jpeg_a_tiled_tiff_and_one_in_lab():
    assert error(decoded(saved(COLOURED.convert("CMYK"), "JPEG", progressive=True)), COLOURED) < LOSSY
    assert error(decoded(tiff(64, 48, SHADES.tobytes() + bytes(16 * 64), tile=64)), GREY) == 0
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    lab = ImageCms.applyTransform(COLOURED, ImageCms.buildTransform(*profiles, "RGB", "LAB"))
    assert error(decoded(saved(lab, "TIFF")), COLOURED) < 2
    assert error(decoded(data_url(lab)), COLOURED) < 2


DEEP = SHADES.astype(np.uint16) * 257
DEEP_FILES = {
    "16 bits in a PNG": saved(Image.fromarray(DEEP)),
    "16 bits of each colour": png(64, 48, depth=16, colour_type=2, rows=rows_of(DEEP.repeat(3, axis=1))),
    "16 bits in a TIFF": saved(Image.fromarray(DEEP), "TIFF"),
    "16 bits, big-endian": saved(Image.fromarray(DEEP.astype(">u2")), "TIFF"),
    "16 bits, with white as 0": tiff(64, 48, (65535 - DEEP).tobytes(), 16, black_is_zero=False),
    "8 bits, with white as 0": tiff(64, 48, (255 - SHADES).tobytes(), black_is_zero=False),
    "12 bits": tiff(64, 48, packed(DEEP >> 4, 12).tobytes(), 12),
    "integers to 255": saved(GREY.convert("I"), "TIFF"),
    "integers to 65535": saved(Image.fromarray(DEEP.astype(np.int32)), "TIFF"),
    "floats to 1": saved(Image.fromarray(SHADES.astype(np.float32) / 255), "TIFF"),
    "floats to 255": saved(GREY.convert("F"), "TIFF"),
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_deep_grey_keeps_its_shades(name):
    assert error(decoded(DEEP_FILES[name]), GREY) == 0
    assert error(decoded(data_url(opened(DEEP_FILES[name]))), GREY) == 0


STORED_AS = {  # what a camera does to the upright picture, for each orientation
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_turns_it_upright(format, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    stored = Image.fromarray(STORED_AS[orientation](np.asarray(COLOURED)))
    content = saved(stored, format, exif=exif, lossless=True)
    for given in (content, data_url(opened(content))):
        assert error(decoded(given), COLOURED) <= LOSSY * (format == "JPEG")


@pytest.mark.filterwarnings("ignore:.*EXIF", "ignore:Truncated File Read")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_costs_no_picture(format):
    for exif in (b"Exif\0\0no TIFF at all", b"Exif\0\0II*\0\xff\xff\0\0"):
        assert error(decoded(saved(COLOURED, format, exif=exif, lossless=True)), COLOURED) < LOSSY


def test_a_turned_photo_with_a_tag_of_the_wrong_type_is_upright():
    entries = struct.pack("<HHII", ORIENTATION, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    content = saved(Image.fromarray(np.rot90(COLOURED)), "JPEG", exif=exif)
    for given in (content, data_url(opened(content))):
        assert error(decoded(given), COLOURED) < LOSSY


@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA"), ("TIFF", "RGBA"), ("TIFF", "LA")]
)
def test_what_lies_under_transparent_pixels_is_not_seen(format, mode):
    pixels = np.dstack([np.where(HIDDEN[..., None], NOISE, COLOURED), np.where(HIDDEN, 0, 255)])
    image = Image.fromarray(pixels.astype(np.uint8)).convert(mode)
    for given in (saved(image, format, lossless=True, exact=True), data_url(image)):
        assert error(decoded(given), half_white(image)) == 0


def test_partial_transparency_is_blended_with_white():
    for format in ("PNG", "WEBP"):
        content = saved(Image.new("RGBA", (8, 8), (0, 0, 0, 51)), format)
        assert error(decoded(content), Image.new("L", (8, 8), 204)) <= 1


def test_one_colour_may_be_transparent():
    palette = COLOURED.quantize(100)
    palette.paste(7, (0, 0, 32, 48))
    indexed = np.where((np.asarray(palette) == 7)[..., None], 255, palette.convert("RGB")).astype(np.uint8)
    for format in ("PNG", "GIF"):
        content = saved(palette, format, transparency=7)
        assert error(decoded(content), Image.fromarray(indexed)) == 0
        assert error(decoded(data_url(opened(content))), Image.fromarray(indexed)) == 0
    coloured = COLOURED.copy()
    coloured.paste((1, 2, 3), (0, 0, 32, 48))
    assert error(decoded(saved(coloured, transparency=(1, 2, 3))), half_white(COLOURED)) == 0
    deep = rows_of((np.asarray(coloured, np.uint16) * 256 + 128).astype(">u2"))
    key = (b"tRNS", struct.pack(">3H", 384, 640, 896))
    assert error(decoded(png(64, 48, key, depth=16, colour_type=2, rows=deep)), half_white(COLOURED)) == 0


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
def test_one_shade_of_grey_may_be_transparent(depth):
    white = 2**depth - 1
    key = white // 2
    values = np.where(HIDDEN, key, DEEP >> 16 - depth)
    content = png(
        64, 48, (b"tRNS", struct.pack(">H", key)), depth=depth, colour_type=0, rows=rows_of(packed(values, depth))
    )
    expected = np.where(values == key, 255, np.rint(values / white * 255)).astype(np.uint8)
    assert error(decoded(content), Image.fromarray(expected)) == 0


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "MPO"])
def test_of_several_frames_the_first_is_seen(format):
    content = saved(COLOURED, format, save_all=True, append_images=[picture(2, 64, 48)], lossless=True)
    assert error(decoded(content), COLOURED) < LOSSY


def test_a_scan_of_several_pages_is_refused_but_not_one_with_a_thumbnail():
    thumbnail = picture(1, 8, 6)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    assert error(decoded(saved(COLOURED, "TIFF", save_all=True, append_images=[thumbnail])), COLOURED) == 0
    for later in ([GREY.copy()], [thumbnail, GREY.copy()]):
        with pytest.raises(InvalidRequest, match="TIFF of several pages"):
            decoded(saved(COLOURED, "TIFF", save_all=True, append_images=later))


OTHER_FILES = {
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "AVIF": saved(COLOURED, "AVIF"),
    "a video": b"\0\0\0\x18ftypmp42\0\0\0\0",
    "JPEG XL": b"\xff\x0a\xfa\x1f",
    "JPEG 2000": saved(COLOURED, "JPEG2000"),
    "PDF": saved(COLOURED, "PDF"),
    "SVG": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "Photoshop's format": b"8BPS\0\1",
    "an icon file": saved(COLOURED, "ICO"),
    "Netpbm": saved(COLOURED, "PPM"),
    "damaged, or is no picture": saved(COLOURED, "EPS"),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_a_format_that_is_not_read_is_named(name):
    with pytest.raises(InvalidRequest, match=f"^Picture 1 is {name}. Kobento reads JPEG, PNG, WebP"):
        decoded(OTHER_FILES[name])


@pytest.mark.parametrize("format", MODES)
def test_half_a_file_is_refused(format):
    content = saved(Image.fromarray(NOISE), format)
    with pytest.raises(InvalidRequest, match=r"^Picture 1 is damaged"):
        decoded(content[: len(content) // 2])


def test_base64_as_clients_write_it():
    content = saved(COLOURED, "BMP") + b"\0"
    plain = base64.b64encode(content).decode()
    assert set(plain) >= set("+/=")
    for text in (
        plain.rstrip("="),
        base64.urlsafe_b64encode(content).decode(),
        base64.encodebytes(content).decode().replace("\n", "\r\n"),
        f" {plain}\n",
        quote(plain, safe=""),
    ):
        assert error(decoded(f"data:image/bmp;base64,{text}"), COLOURED) == 0
    for start in ("data:image/jpeg;base64,", "DATA:IMAGE/BMP;BASE64,", "data:;base64,", "data:a/b;name=c.bmp;base64,"):
        assert error(decoded(start + plain), COLOURED) == 0
    for url, cause in [
        ("data:image/png;base64,A", "is not valid base64"),
        ("data:image/png;base64,éééé", "is not valid base64"),
        ("data:image/png;base64,", "is no picture"),
        (plain, "`data:image/png;base64,`"),
        ("", "is not in the request"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            decoded(url)


def test_a_file_may_have_so_many_bytes(tmp_path):
    largest = saved(COLOURED).ljust(limits.PICTURE_BYTES, b"\0")
    assert error(decoded(largest), COLOURED) == 0
    with pytest.raises(InvalidRequest, match="larger than the limit of 24,000,000 bytes"):
        decoded(largest + b"\0")
    (tmp_path / "large.png").write_bytes(largest + b"\0")
    with pytest.raises(BadRequestError, match="larger than the limit of 24,000,000 bytes"):
        data_url(tmp_path / "large.png")


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("a picture was decoded"))


def test_a_picture_may_have_so_many_pixels(no_decoding):
    allowed = [png(6000, 6000), jpeg_that_says(8000, 8000), png(65_535, 1)]
    refused = {"36,000,000": png(6000, 6001), "64,000,000": jpeg_that_says(8000, 8001), "65,535": png(65_536, 1)}
    assert [PictureFile(Picture(url_of(each), "image"), 1).pixels for each in allowed] == [36e6, 64e6, 65_535]
    for limit, content in refused.items():
        with pytest.raises(InvalidRequest, match=f"limit of {limit}"):
            decoded(content)


def test_a_photo_that_pillow_has_opened_stays_within_the_limits():
    grain = np.random.default_rng(0).integers(0, 8, (1400, 1800, 3), np.uint8)
    photo = Image.fromarray(np.asarray(picture(1, 1800, 1400)) & 248 | grain)
    assert len(saved(photo, compress_level=3)) > 4_000_000 > len(url := data_url(photo))
    assert error(decoded(url), photo) < LOSSY
    with pytest.raises(BadRequestError, match="truncated"):
        data_url(opened(saved(Image.fromarray(NOISE))[:999]))


def test_a_huge_jpeg_is_decoded_at_half_its_size():
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    found = decoded(saved(Image.new("L", (4800, 3600), 90), "JPEG", exif=exif))
    assert (found.size, found.getpixel((0, 0))) == ((1800, 2400), (90, 90, 90))


def test_a_conversation_may_have_so_many_pictures_and_pixels(folder_of, no_decoding):
    model = support.load(folder_of("idefics3"))
    for pictures, cause in [
        ([png(1, 1)] * 65, "65 pictures, past the limit of 64"),
        ([png(6000, 6000)] * 8, "288,000,000 pixels in its pictures, past the limit of 256,000,000"),
        ([png(1, 1), b"%PDF"], "^Picture 2 is PDF"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            model.inputs.prepare(request(shows(*pictures)))


def test_two_pictures_of_one_size_are_two_and_the_first_is_reused(folder_of):
    model = support.load(folder_of("qwen3_5"))
    first, second = picture(1, 64, 64), picture(2, 64, 64)
    both = request(shows(first, second))
    expected = seeing.processed("qwen3_5", [("user", [first, second])])
    assert model.inputs.tokenize_chat(both) == expected["input_ids"][0].tolist()
    support.run(model, request(shows(first)))
    job = model.inputs.prepare(both)
    assert len(job.unfinished[0].sequence.unseen_tiles) == 1
    model.core.add(job)
    support.drain(model)
    assert job.usage.cached_tokens >= 64


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_bombs_and_damaged_files_are_refused_under_caps_on_memory_and_time():
    child = subprocess.run([sys.executable, "-m", "tests.pictures.damaged"], cwd=support.ROOT, capture_output=True)
    assert child.returncode == 0, child.stderr[-2000:]
    found = json.loads(child.stdout)
    assert {name for name, said in found["bombs"].items() if re.search(r"limit of \d", said)} == bombs().keys()
    assert {said[:9] for said in found["damaged"]} == {"RGB", "Picture 1"}
    assert [said for said in found["damaged"] if said.endswith(": ")] == []  # as after a MemoryError
