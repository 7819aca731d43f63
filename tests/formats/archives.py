"""Writes archives for tests, and reads them back both ways."""

import io
import tarfile

import numpy as np

from feedline.errors import StorageError
from feedline.formats import resolve
from feedline.storage.records import Records, scan

FORMS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}


def tar_bytes(members, form="pax", **attributes):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=FORMS[form]) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            for attribute, value in attributes.items():
                setattr(info, attribute, value)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def numbered(count, size=10, prefix=""):
    """Samples with fields a and b. Up to a size of 512, sample i begins at byte 2048 * i."""
    return [{"__key__": f"{prefix}{i}", "a": bytes([i % 251]) * size, "b": b"%d" % i} for i in range(count)]


def members_of(samples):
    return [(f"{s['__key__']}.{field}", s[field]) for s in samples for field in s if field != "__key__"]


def patched(data, header, place, field, signed=False, checksum=b"%06o\0 "):
    """Overwrites part of the header at byte `header`, and mends its checksum."""
    block = bytearray(data[header : header + 512])
    block[place : place + len(field)] = field
    block[148:156] = b" " * 8
    block[148:156] = checksum % sum(memoryview(block).cast("b" if signed else "B"))
    return data[:header] + block + data[header + 512 :]


def indexed(paths, format=None):
    records = Records(*resolve(paths, format))
    return records.read(np.arange(len(records)))


def streamed(paths, format=None, offset=0):
    files, format = resolve(paths, format)
    return [sample for file in files for block in scan(file, format, offset) for sample in block.samples]


def both_ways(paths, format=None):
    samples = streamed(paths, format)
    assert [list(s.items()) for s in indexed(paths, format)] == [list(s.items()) for s in samples]
    return samples


def until_fault(path, format=None):
    """The samples that a stream gives before it fails, and the message, which must name the file."""
    (file,), format = resolve(path, format)
    samples = []
    try:
        for block in scan(file, format):
            assert block.samples
            samples += block.samples
    except StorageError as error:
        assert str(path) in str(error)
        return samples, str(error)
    raise AssertionError("The stream ended with no error.")
