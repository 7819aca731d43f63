"""Copies of remote files on a local disk."""


class DiskCache:
    pass
