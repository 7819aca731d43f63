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
    def save(cls) -> GlobalGenerators:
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
        return not (
            same_torch and self.python == now.python and all(map(np.array_equal, self.numpy, now.numpy, strict=False))
        )

    def then(self, later: GlobalGenerators) -> GlobalGenerators:
        return GlobalGenerators(later.python or self.python, later.numpy or self.numpy, later.torch or self.torch)


class Watch:
    """Tells which of the generators have moved since it last looked.

    It compares their memory, since `getstate` and `get_state` take a hundred times as long.
    """

    def __init__(self) -> None:
        self._python: Any = random.seed.__self__  # type: ignore[attr-defined]
        self._python_words = _memory(id(self._python) + object.__basicsize__)
        self._bits: Any = None
        self._last = self._look()
        self._holds_a_normal = bool(np.random.get_state(legacy=False)["has_gauss"])

    def moved(self) -> GlobalGenerators | None:
        now, last = self._look(), self._last
        if now == last and not self._holds_a_normal:  # which NumPy hands out with no step of its generator
            return None
        self._last, numpy = now, None
        if now[1] != last[1] or self._holds_a_normal:
            numpy = np.random.get_state(legacy=False)
            self._holds_a_normal = bool(numpy["has_gauss"])
        return GlobalGenerators(
            None if now[0] == last[0] else random.getstate(), numpy, None if now[2] == last[2] else now[2]
        )

    def _look(self) -> tuple[Any, Any, bytes | None]:
        bits = np.random.mtrand.get_bit_generator()  # type: ignore[no-untyped-call,unused-ignore]
        if bits is not self._bits:
            self._bits, self._words = (
                bits,
                _memory(bits.ctypes.state_address) if type(bits) is np.random.MT19937 else None,
            )
        numpy = self._words.raw if self._words else object()
        return (self._python_words.raw, self._python.gauss_next), numpy, _torch_state()


def _memory(address: int) -> Any:
    """A Mersenne Twister's 624 words, and its place among them."""
    return (ctypes.c_char * (4 * 625)).from_address(address)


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
