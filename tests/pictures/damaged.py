"""Files that are damaged, cut off or made to cost much, and a program that decodes them in bounded memory and time."""

import base64
import io
import json
import random
import resource
import struct
import zlib

import numpy as np
import psutil
from PIL import Image

from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.pictures.decoding import PictureFile
from kobento.engine.requests import Picture

MEMORY_BYTES = 1 << 30
CPU_SECONDS = 60


def decoded(content):
    url = content if isinstance(content, str) else f"data:image/png;base64,{base64.b64encode(content).decode()}"
    return PictureFile(Picture(url, "image_url"), 1).decode()


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(width, height, *chunks, depth=8, colour_type=6, rows=b""):
    """A PNG with these chunks before its pixels. Pillow can't write every kind."""
    header = (b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    chunks = [header, *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data)) for name, data in chunks
    )


def tiff(width, height, pixels, bits=8, *, black_is_zero=True, tile=None):
    """A grey TIFF, in one strip or in one compressed tile."""
    tags = {256: width, 257: height, 258: bits, 262: int(black_is_zero)}
    if tile:
        pixels = zlib.compress(pixels)
        tags |= {259: 8, 322: tile, 323: tile, 324: 8, 325: len(pixels)}
    else:
        tags |= {259: 1, 273: 8, 278: height, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + struct.pack("<H", len(tags)) + entries + bytes(4)


def jpeg_that_says(width, height, **options):
    content = saved(Image.new("L", (8, 8)), "JPEG", **options)
    at = content.index(b"\xff\xc2" if options else b"\xff\xc0") + 5
    return content[:at] + struct.pack(">HH", height, width) + content[at + 4 :]


def bombs():
    """Small files that would take gigabytes or hours."""
    side = 20_000
    animated = [(b"acTL", struct.pack(">II", 1, 0)), (b"fcTL", struct.pack(">5IHHBB", 0, 1, 1, 0, 0, 1, 1, 1, 0))]
    large_header = (b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0))
    gif = saved(Image.new("P", (8, 8)), "GIF")
    bmp = saved(Image.new("RGB", (8, 8)), "BMP")
    webp = saved(Image.new("RGB", (8, 8)), "WEBP", lossless=True)
    progressive = jpeg_that_says(8000, 8000, progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    return {
        "PNG": png(side, side),
        "PNG that Pillow only warns of": png(10_000, 10_000),
        "PNG of one column": png(1, 30_000_000),
        "animated PNG": png(side, side, *animated),
        "animated PNG with a second header": png(8, 8, large_header, *animated),
        "JPEG": jpeg_that_says(side, side),
        "JPEG of many scans": progressive[:-2] + last_scan * 50_000 + b"\xff\xd9",
        "GIF": gif[:6] + struct.pack("<HH", side, side) + gif[10:],
        "BMP": bmp[:18] + struct.pack("<ii", side, side) + bmp[26:],
        "WebP": webp[:21] + struct.pack("<I", 6999 | 6999 << 14) + webp[25:],
        "TIFF": tiff(side, side, b"\0\0"),
        "TIFF of one huge tile": tiff(16, 16, bytes(256), tile=40_000),
    }


def sound_files():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 4), np.uint8))
    opaque, exif = noise.convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    frames = {"save_all": True, "append_images": [opaque.rotate(180)]}
    yield from (saved(opaque, "JPEG", exif=exif, progressive=progressive) for progressive in (False, True))
    yield from (saved(noise.convert(mode), "PNG", exif=exif) for mode in ("RGBA", "P", "1"))
    yield from (saved(noise, "WEBP", exif=exif, lossless=lossless) for lossless in (False, True))
    yield from (saved(opaque, format, **frames) for format in ("GIF", "PNG", "WEBP", "MPO"))
    yield from (saved(noise.convert(mode), "BMP") for mode in ("RGB", "P"))
    yield from (saved(opaque, "TIFF", compression=way) for way in ("raw", "tiff_lzw", "jpeg", "packbits"))
    yield saved(noise.convert("1"), "TIFF", compression="group4")
    yield saved(noise.convert("F"), "TIFF", compression="tiff_adobe_deflate")


def damaged_files(rng):
    for content in sound_files():
        for _ in range(15):
            yield content[: rng.randrange(len(content))]
        for _ in range(60):
            changed = bytearray(content)
            for _ in range(rng.randint(1, 4)):
                near_an_end = rng.randrange(-150, 150) % len(changed)  # where the headers are
                place = rng.choice([near_an_end, rng.randrange(len(changed))])
                changed[place] = rng.choice([0, 127, 255, rng.randrange(256)])
            yield bytes(changed)


def outcome(content):
    try:
        return decoded(content).mode
    except InvalidRequest as refusal:
        return str(refusal)


if __name__ == "__main__":
    process = psutil.Process()
    resource.setrlimit(resource.RLIMIT_DATA, (process.memory_info().data + MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    found = {"bombs": {name: outcome(content) for name, content in bombs().items()}}
    found["damaged"] = list(map(outcome, damaged_files(random.Random(0))))
    print(json.dumps(found))
