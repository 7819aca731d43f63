"""Optional libraries, imported when they are first used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports `module`, or says which extra of feedline brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}, which comes with feedline's '{extra}' extra: pip install 'feedline[{extra}]'",
            name=error.name,
        ) from error
