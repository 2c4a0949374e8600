"""Turns a Pillow image of any mode into what a person sees when they open it."""

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

_TO_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def as_seen(image: Image.Image) -> Image.Image:
    """Returns the picture upright and in RGB, with white behind it. The image that is given doesn't change."""
    image.load()  # which already turns a TIFF
    turn = _turn_of(image)
    if image.mode[0] in "IF":
        image = _in_bytes(image)
    if image.has_transparency_data:
        image = _on_white(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Returns what makes the picture upright. Pillow's `exif_transpose` would fail on any other tag that is damaged."""
    try:
        return _TO_UPRIGHT.get(image.getexif().get(Tag.Orientation, 1))
    except Exception:  # a viewer, too, shows a picture whose EXIF it can't read
        return None


def _in_bytes(image: Image.Image) -> Image.Image:
    """Returns a deep grey picture in 8 bits. Pillow's own conversion makes all but the darkest pixels white."""
    tiff_tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    shades = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0)
    if image.mode.startswith("I;16"):
        white = 4095.0 if tiff_tags.get(Tag.BitsPerSample) == (12,) else 65535.0
    else:
        brightest = float(shades.max())
        white = next((usual for usual in (1, 255, 65535) if brightest <= usual), brightest)
    grey = np.rint(shades.clip(0, out=shades) * np.float32(255 / white)).astype(np.uint8)
    if tiff_tags.get(Tag.PhotometricInterpretation) == 0:  # 0 is white
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    image = image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background
