"""Writes a dataset to shards."""

from feedline.writing.shards import write

__all__ = ["write"]
