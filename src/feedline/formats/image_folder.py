"""Images in one folder for each class."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from feedline.formats.decoding import IMAGE_EXTENSIONS
from feedline.formats.files import WholeFiles
from feedline.formats.tar.members import KEY
from feedline.order.seeds import digest
from feedline.storage.paths import File, Paths, expand
from feedline.storage.remote.redaction import is_http


@dataclass(frozen=True, repr=False)
class ImageFolder(WholeFiles):
    """`root/dog/a.jpg` gives `{"__key__": path, "image": b"...", "label": 1, "class_name": "dog"}`.

    A label is a place in `classes`. By default those are the sorted names of the top folders that hold images.
    """

    classes: Sequence[str] | None = None
    _labels: Mapping[str, tuple[int, str]] = field(default_factory=dict, kw_only=True, compare=False)  # by folder

    extensions = tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)
    recursive = True

    def __post_init__(self) -> None:
        if self.classes is not None:
            if isinstance(self.classes, str | set | frozenset) or len(set(self.classes)) < len(self.classes):
                raise ValueError(f"classes must be a list of distinct folder names, not {self.classes!r}.")
            object.__setattr__(self, "classes", tuple(self.classes))

    def __repr__(self) -> str:
        """It goes into every state, where a thousand names would be too many."""
        if self.classes is None:
            return "ImageFolder()"
        return f"ImageFolder({len(self.classes)} classes, names {digest(*self.classes):016x})"

    @classmethod
    def find_classes(cls, paths: Paths, **options: Any) -> list[str]:
        """The classes' names, in the order of their labels. It takes the paths and options that `fl.read` does."""
        files = expand(paths, lambda name: name.lower().endswith(cls.extensions), recursive=True, **options)
        return list(cls().for_files(files).classes or ())

    def for_files(self, files: tuple[File, ...]) -> ImageFolder:
        examples = {_folder(file): file for file in files}
        parts = [(unquote(folder) if is_http(folder) else folder).split("/") for folder in examples]
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))))
        classes = self.classes
        if classes is None:
            below = [names[shared - (len(parts) == 1) :] for names in parts]
            classes = _top_folders(below, examples.values())
        labels = {name: (label, name) for label, name in enumerate(classes)}
        found = {}
        for (folder, file), names in zip(examples.items(), parts, strict=True):
            # The shared folders count too, since all the images may be of one class.
            name = next((name for name in names[shared:] + names[:shared][::-1] if name in labels), None)
            if name is None:
                raise ValueError(f"{file.path} is in no folder that `classes` names. Add its class, or leave it out.")
            found[folder] = labels[name]
        return replace(self, classes=classes, _labels=found)

    def sample(self, file: File, content: bytes) -> dict[str, Any]:
        label, name = self._labels[_folder(file)]
        return {KEY: file.path, "image": content, "label": label, "class_name": name}


def _folder(file: File) -> str:
    return file.path.replace(os.sep, "/").rpartition("/")[0]


def _top_folders(folders: list[list[str]], examples: Iterable[File]) -> list[str]:
    for names, file in zip(folders, examples, strict=True):
        if not names:
            raise ValueError(
                f"{file.path} lies beside the classes' folders, so it has no class. "
                "Move it, or give a pattern such as 'root/*/*.jpg'."
            )
    tops = sorted({names[0] for names in folders})
    seconds = Counter(second for _, second in {(names[0], names[1]) for names in folders if len(names) > 1})
    if len(repeated := sorted(name for name, count in seconds.items() if count > 1)) > 1:
        raise ValueError(
            f"The classes could be the folders {tops[:3]}, or the folders {repeated[:3]} that come again inside them. "
            "Give the folder that holds the classes, or name them with fl.ImageFolder(classes=[...])."
        )
    return tops
