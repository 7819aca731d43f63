"""The global random generators of Python, NumPy and torch."""

import ctypes
import random
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class GlobalGenerators:
    """Their states at one moment. None leaves one out."""

    python: Any = None
    numpy: Any = None
    torch: bytes | None = None

    @classmethod
    def save(cls) -> "GlobalGenerators":
        return cls(random.getstate(), np.random.get_state(), _torch_state())

    def restore(self) -> None:
        if self.python:
            random.setstate(self.python)
        if self.numpy:
            np.random.set_state(self.numpy)
        if self.torch:
            set_torch_state(sys.modules["torch"].default_generator, self.torch)

    def have_moved(self) -> bool:
        now = self.save()
        same_torch = self.torch is None or self.torch == now.torch
        return not (same_torch and self.python == now.python and all(map(np.array_equal, self.numpy, now.numpy)))

    def then(self, later: "GlobalGenerators") -> "GlobalGenerators":
        return GlobalGenerators(later.python or self.python, later.numpy or self.numpy, later.torch or self.torch)


class Watch:
    """Tells which of the generators have moved since it last looked, in a few microseconds if none has."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = random.getstate(), _numpy_bytes(), _torch_state()
        self._holds_a_normal = bool(np.random.get_state(legacy=False)["has_gauss"])

    def moved(self) -> GlobalGenerators | None:
        python, numpy, torch = random.getstate(), _numpy_bytes(), _torch_state()
        numpy_state: Any = None
        if numpy != self._numpy or self._holds_a_normal:  # which is handed out with no step of the generator
            numpy_state = np.random.get_state(legacy=False)
            self._holds_a_normal = bool(numpy_state["has_gauss"])
        parts = None if python == self._python else python, numpy_state, None if torch == self._torch else torch
        self._python, self._numpy, self._torch = python, numpy, torch
        return GlobalGenerators(*parts) if any(parts) else None


def _numpy_bytes() -> object:
    """`get_state` takes fifty times as long."""
    bits = np.random.mtrand.get_bit_generator()  # type: ignore[no-untyped-call,unused-ignore]
    words = 624 + 1  # and the place among them
    return ctypes.string_at(bits.ctypes.state_address, 4 * words) if type(bits) is np.random.MT19937 else object()


def _torch_state() -> bytes | None:
    torch = sys.modules.get("torch")
    return torch_state(torch.default_generator) if torch else None


def torch_state(generator: Any) -> bytes:
    state: bytes = generator.get_state().numpy().tobytes()
    return state


def set_torch_state(generator: Any, state: bytes) -> None:
    generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(bytearray(state), np.uint8)))


def seed_globals(key: int | None) -> None:
    """None takes fresh entropy."""
    # All three are Mersenne Twisters: with one seed they would draw the same bits.
    random.seed(key)
    np.random.seed(key and key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(random.getrandbits(64) if key is None else key)
