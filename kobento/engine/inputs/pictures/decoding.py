"""Reads a picture as a person would see it. Its limits are checked from its header, before any pixel is decoded."""

import base64
import binascii
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Picture

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_READABLE = "Kobento reads JPEG, PNG, WebP, GIF, BMP and TIFF."
_OTHER_FORMATS = {
    "HEIC": rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "AVIF": rb".{4}ftypavi[fs]",
    "a video": rb".{4}ftyp|\x1a\x45\xdf\xa3",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PDF": rb"%PDF",
    "SVG": rb".*<svg",
    "Photoshop's format": rb"8BPS",
    "an icon file": rb"\0\0\x01\0",
    "Netpbm": rb"P[1-7]\s",
}
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/")
_HOW_TO_SEND = (
    "The server fetches no URL and reads no file. Send the picture itself, as `data:image/png;base64,` and then its "
    "bytes in base64, or in Anthropic's API as a source of the type `base64`."
)
_WHOLE_JPEG_PIXELS = 4096 * 4096  # a larger JPEG is decoded at half its size, which is still more than any tower takes
_SUBFILE_TYPE = 254  # a TIFF tag, whose lowest bit marks a smaller copy of another page


class PictureFile:
    """This is a picture whose header has been read."""

    def __init__(self, picture: Picture, number: int) -> None:
        """`number` counts the conversation's pictures from 1, for an error's message."""
        self._number = number
        content = self._content(picture.url)
        with self._reading(content):
            self._image = Image.open(io.BytesIO(content), formats=FORMATS)
            self._refuse_pages()
        self.pixels = self._image.width * self._image.height
        self._is_jpeg = self._image.format in ("JPEG", "MPO")
        most = limits.JPEG_PIXELS if self._is_jpeg else limits.PICTURE_PIXELS
        if self.pixels > most:
            raise self._refusal(f"has {self.pixels:,} pixels, past the limit of {most:,}.")

    def decode(self) -> Image.Image:
        """Returns the picture upright and in RGB, with white behind it. Of an animation, it is the first frame."""
        with self._reading(), self._image as image:
            del self._image  # which would keep all its pixels
            if self._is_jpeg and self.pixels > _WHOLE_JPEG_PIXELS:
                image.draft(None, (max(1, image.width // 2), max(1, image.height // 2)))
            ImageOps.exif_transpose(image, in_place=True)
            return _on_white(_in_bytes(image) if image.mode[0] in "IF" else image)

    def _content(self, url: str) -> bytes:
        start = _DATA_URL.match(url)
        if not start:
            raise self._refusal(f"is not in the request. {_HOW_TO_SEND}")
        if (len(url) - start.end()) * 3 // 4 > limits.PICTURE_BYTES:
            raise self._refusal(f"is larger than the limit of {limits.PICTURE_BYTES:,} bytes.")
        try:  # line breaks are skipped, and so is padding that isn't needed
            return base64.b64decode(url[start.end() :].translate(_URL_SAFE) + "==")
        except (binascii.Error, ValueError):
            raise self._refusal("is not valid base64.") from None

    def _refuse_pages(self) -> None:
        """Raises InvalidRequest for a scan of several pages, since the model would see only the first."""
        image = self._image
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            image.seek(1)
            if not image.getexif().get(_SUBFILE_TYPE, 0) & 1:
                raise self._refusal("is a TIFF of several pages. Send each page as a picture of its own.")
            image.seek(0)

    @contextmanager
    def _reading(self, content: bytes = b"") -> Iterator[None]:
        """Turns any error of Pillow's into a refusal. A decoder may raise anything for a damaged file."""
        try:
            yield
        except InvalidRequest:
            raise
        except Image.DecompressionBombError:
            raise self._refusal(f"has more pixels than the limit of {limits.PICTURE_PIXELS:,}.") from None
        except UnidentifiedImageError:
            for name, signature in _OTHER_FORMATS.items():
                if re.match(signature, content[:1024], re.DOTALL):
                    raise self._refusal(f"is {name}. {_READABLE}") from None
            raise self._refusal(f"is damaged, or is no picture. {_READABLE}") from None
        except Exception as error:
            raise self._refusal(f"is damaged or cut off: {str(error)[:100]}") from None

    def _refusal(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"Picture {self._number} {problem}", "messages")


def _in_bytes(image: Image.Image) -> Image.Image:
    """Returns a grey picture of 16 or 32 bits in 8. Pillow's own conversion makes all but the darkest pixels white."""
    values = np.asarray(image)
    shades = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0)
    brightest = float(shades.max())
    usual_whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((white for white in usual_whites if brightest <= white), brightest)
    grey = np.rint(shades.clip(0, out=shades) * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background
