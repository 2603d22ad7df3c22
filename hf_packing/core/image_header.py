"""The size at which an image is shown, read without decoding a pixel."""

import struct
from typing import IO

from hf_packing.core.errors import missing_extra

_ORIENTATION_TAG = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
_PNG_SIGNATURE_BYTES = 8
_PNG_CHECKSUM_BYTES = 4
_PNG_METADATA = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")


def upright_size(file: IO[bytes], formats: list[str] | None = None) -> tuple[int, int] | None:
    """The width and height after Pillow's ``exif_transpose``, which ``datasets`` applies. None if unreadable."""
    try:
        from PIL import Image
    except ImportError as error:
        raise missing_extra("Reading image sizes", "images") from error
    try:
        image = Image.open(file, formats=formats)
        if image.format == "TIFF":  # its reader has turned the size already
            return image.size
        if image.format == "PNG" and _has_late_orientation(file):
            image.load()
        # A PNG's own `getexif` would always decode it.
        orientation = Image.Image.getexif(image).get(_ORIENTATION_TAG)
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError):
        return None
    width, height = image.size
    return (height, width) if orientation in _QUARTER_TURNS else (width, height)


def _has_late_orientation(png: IO[bytes]) -> bool:
    """Whether EXIF or XMP follows the pixels. Pillow reads that only by decoding them."""
    png.seek(_PNG_SIGNATURE_BYTES)
    after_pixels = False
    while len(header := png.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        start = png.tell()
        after_pixels = after_pixels or kind == b"IDAT"
        if after_pixels and kind in _PNG_METADATA:
            keyword = png.read(min(length, 32))
            if kind == b"eXIf" or b"exif" in keyword or b"xmp" in keyword:
                return True
        png.seek(start + length + _PNG_CHECKSUM_BYTES)
    return False
