"""Reads a picture as a person would see it. Its limits are checked from its header, before any pixel is decoded."""

import base64
import binascii
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from kobento.appearance import as_seen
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
_OTHER_SPELLINGS = {"-": "+", "_": "/", "%2B": "+", "%2F": "/", "%3D": "="}  # which base64 has in URLs
_HOW_TO_SEND = (
    "The server fetches no URL and reads no file. Send the picture itself, as `data:image/png;base64,` and then its "
    "bytes in base64, or in Anthropic's API as a source of the type `base64`."
)
_WHOLE_JPEG_PIXELS = 4096 * 4096  # a larger JPEG is decoded at half its size, which is still more than any tower takes
_JPEG_SCAN = re.compile(rb"\xff\xda\0(\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")  # its marker, length and channels
_MOST_SMALLER_COPIES = 16  # of a TIFF's page, each of half the size


class PictureFile:
    """This is a picture whose header has been read."""

    def __init__(self, picture: Picture, number: int) -> None:
        """`number` counts the conversation's pictures from 1, for an error's message."""
        self._number = number
        content = self._content(picture.url)
        with self._reading(content):
            self._image = Image.open(io.BytesIO(content), formats=FORMATS)
            self._is_jpeg = self._image.format in ("JPEG", "MPO")
            self.pixels = self._image.width * self._image.height
            if isinstance(self._image, TiffImageFile):
                self._refuse_pages(self._image)
                tags = self._image.tag_v2
                self.pixels = max(self.pixels, int(tags.get(Tag.TileWidth, 0)) * int(tags.get(Tag.TileLength, 0)))
        self._check_cost(content)

    def decode(self) -> Image.Image:
        """Returns the picture upright and in RGB, with white behind it. Of an animation, it is the first frame."""
        image = self._image
        del self._image  # or this object would keep the decoded pixels in memory
        with self._reading():
            if self._is_jpeg and self.pixels > _WHOLE_JPEG_PIXELS:
                image.draft(None, (max(1, image.width // 2), max(1, image.height // 2)))
            _scale_transparent_colour(image)
            return as_seen(image)

    def _check_cost(self, content: bytes) -> None:
        """Raises InvalidRequest if decoding or scaling the picture would take too much memory or time."""
        most = limits.JPEG_PIXELS if self._is_jpeg else limits.PICTURE_PIXELS
        if self.pixels > most:
            raise self._refusal(f"has {self.pixels:,} pixels, past the limit of {most:,}.")
        if (side := max(self._image.size)) > limits.PICTURE_SIDE:
            raise self._refusal(f"has a side of {side:,} pixels, past the limit of {limits.PICTURE_SIDE:,}.")
        scans_past_the_limit = islice(_JPEG_SCAN.finditer(content), limits.JPEG_SCANS, None)
        if self._is_jpeg and any(scans_past_the_limit):
            raise self._refusal(f"is a JPEG of more scans than the limit of {limits.JPEG_SCANS}.")

    def _content(self, url: str) -> bytes:
        start = _DATA_URL.match(url)
        if not start:
            raise self._refusal(f"is not in the request. {_HOW_TO_SEND}")
        if (len(url) - start.end()) * 3 // 4 > limits.PICTURE_BYTES:
            raise self._refusal(f"is larger than the limit of {limits.PICTURE_BYTES:,} bytes.")
        encoded = url[start.end() :]
        for other, usual in _OTHER_SPELLINGS.items():
            encoded = encoded.replace(other, usual)
        try:  # line breaks are skipped, and so is padding that isn't needed
            return base64.b64decode(encoded + "==")
        except (binascii.Error, ValueError):
            raise self._refusal("is not valid base64.") from None

    def _refuse_pages(self, tiff: TiffImageFile) -> None:
        """Raises InvalidRequest for a scan of several pages, since the model would see only the first."""
        with suppress(EOFError):
            for frame in range(1, _MOST_SMALLER_COPIES + 1):
                tiff.seek(frame)
                is_smaller_copy = tiff.tag_v2.get(Tag.NewSubfileType, 0) & 1
                if not is_smaller_copy:
                    raise self._refusal("is a TIFF of several pages. Send each page as a picture of its own.")
        tiff.seek(0)

    @contextmanager
    def _reading(self, content: bytes = b"") -> Iterator[None]:
        """Turns any error of Pillow's into a refusal. A decoder may raise anything for a damaged file."""
        try:
            yield
        except InvalidRequest:
            raise
        except Image.DecompressionBombError:
            most = f"{limits.PICTURE_PIXELS:,}, or of {limits.JPEG_PIXELS:,} for a JPEG"
            raise self._refusal(f"has more pixels than the limit of {most}.") from None
        except UnidentifiedImageError:
            for name, signature in _OTHER_FORMATS.items():
                if re.match(signature, content[:1024], re.DOTALL):
                    raise self._refusal(f"is {name}. {_READABLE}") from None
            raise self._refusal(f"is damaged, or is no picture. {_READABLE}") from None
        except Exception as error:
            raise self._refusal(f"is damaged or cut off: {str(error)[:100]}") from None

    def _refusal(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"Picture {self._number} {problem}", "messages")


def _scale_transparent_colour(image: ImageFile.ImageFile) -> None:
    """Gives a PNG's transparent colour in 8 bits, which is what Pillow makes of its pixels."""
    colour = image.info.get("transparency")
    if image.format != "PNG" or colour is None:
        return
    match image.tile[0][3]:  # how the file holds a pixel
        case "L;2":
            image.info["transparency"] = colour * 85
        case "L;4":
            image.info["transparency"] = colour * 17
        case "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in colour)
