"""Image decoding for training. The image libraries are imported when they are first used."""

from feedline.vision.decode import decode_image
from feedline.vision.load_image import LoadImage

__all__ = ["LoadImage", "decode_image"]
