"""Chooses the format from the files' names."""

from feedline.formats.tar import Tar
from feedline.storage.compression import split_compression
from feedline.storage.paths import File, Paths, expand
from feedline.storage.records import Format

_FORMATS: tuple[Format, ...] = (Tar(),)


def resolve(paths: Paths, format: Format | None) -> tuple[tuple[File, ...], Format]:
    """Lists the files, and infers their format if it is None."""
    choices = _FORMATS if format is None else (format,)
    files = expand(paths, lambda name: any(_fits(name, choice) for choice in choices))
    if format is not None:
        return files, format
    format = next((choice for choice in choices if _fits(files[0].name, choice)), choices[0])
    for file in files:
        if not _fits(file.name, format):
            known = ", ".join(extension for choice in choices for extension in choice.extensions)
            raise ValueError(
                f"Cannot infer one format from the names, because of {file.path} (known: {known}). "
                "Leave that file out, or give the format, such as fl.Tar()."
            )
    return files, format


def _fits(name: str, format: Format) -> bool:
    return split_compression(name)[0].endswith(format.extensions)
