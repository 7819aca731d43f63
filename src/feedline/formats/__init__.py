"""File formats, and the decoding of a sample's fields."""

from feedline.formats.array_record import ArrayRecord
from feedline.formats.arrow import Arrow
from feedline.formats.cifar import Cifar
from feedline.formats.csv import Csv
from feedline.formats.decoding import decode, decoder
from feedline.formats.files import Files
from feedline.formats.idx import Idx
from feedline.formats.image_folder import ImageFolder
from feedline.formats.inference import resolve
from feedline.formats.json_array import JsonArray
from feedline.formats.json_lines import JsonLines
from feedline.formats.npy import Npy
from feedline.formats.parquet import Parquet
from feedline.formats.tar import Tar
from feedline.formats.text import Text
from feedline.formats.tfrecord import TFRecord
from feedline.formats.tokens import Tokens
from feedline.formats.zip import Zip

__all__ = [
    "ArrayRecord",
    "Arrow",
    "Cifar",
    "Csv",
    "Files",
    "Idx",
    "ImageFolder",
    "JsonArray",
    "JsonLines",
    "Npy",
    "Parquet",
    "TFRecord",
    "Tar",
    "Text",
    "Tokens",
    "Zip",
    "decode",
    "decoder",
    "resolve",
]
