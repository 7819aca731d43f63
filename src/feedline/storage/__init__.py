"""Paths, ranged and remote reads, decompression and caches. These names are what a format of your own needs."""

from feedline.storage.index import FileIndex, Index
from feedline.storage.paths import File
from feedline.storage.ranges import read_ranges
from feedline.storage.records import Block, Format, IndexedFormat
from feedline.storage.window import Window

__all__ = ["Block", "File", "FileIndex", "Format", "Index", "IndexedFormat", "Window", "read_ranges"]
