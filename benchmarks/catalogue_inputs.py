"""The inputs that the rows of the catalogue's benchmark name, for each shape, dtype and layout."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import tegula as tg
from benchmarks import floors, formats


class Setting(NamedTuple):
    shape: tuple[int, int] = (4096, 1024)
    dtype: torch.dtype = torch.float32
    layout: str = "dense"


LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "dense": lambda x: placed(x),
    "transposed": lambda x: placed(x.T).T,
    "stepped": lambda x: placed(x.repeat_interleave(2, 1))[:, ::2],
    "broadcast": lambda x: placed(x[:1]).expand(x.shape),
}

SETTINGS = {
    "small": Setting((16, 64)),
    "large": Setting(),
    "bf16": Setting(dtype=torch.bfloat16),
    "u8": Setting(dtype=torch.uint8),
    "i64": Setting(dtype=torch.int64),
    "f64": Setting(dtype=torch.float64),
    "transposed": Setting(layout="transposed"),
    "stepped": Setting(layout="stepped"),
    "broadcast": Setting(layout="broadcast"),
    "short rows": Setting((1 << 20, 3)),
    "rows of 21": Setting((200_000, 21)),
    "one long row": Setting((1, 1 << 22)),
}
"""Every row runs in the first two."""


def placed(x: torch.Tensor) -> torch.Tensor:
    """A dense copy, on huge pages."""
    return torch.from_numpy(floors.aligned(x.numel() * x.itemsize)).view(x.dtype).view(x.shape).copy_(x)


class Inputs:
    """Each is made when a row first names it. `x`, `y` and `out` alone follow the setting's layout."""

    def __init__(self, setting: Setting) -> None:
        self.setting, (height, width) = setting, setting.shape
        shape, laid_out = setting.shape, LAYOUTS[setting.layout]
        self.makers: dict[str, Callable[[], torch.Tensor]] = {
            "x": lambda: laid_out(self._numbers(shape)),
            "y": lambda: laid_out(self._numbers(shape)),
            "out": lambda: (placed if setting.layout == "broadcast" else laid_out)(self._numbers(shape)),
            "p": lambda: placed(torch.rand(shape) + 0.5),  # positive
            "u": lambda: placed(1 + 0.01 * torch.randn(shape)),  # near 1, for products
            "i": lambda: placed(torch.randint(-1000, 1000, shape, dtype=torch.int32)),
            "j": lambda: placed(torch.randint(1, 16, shape, dtype=torch.int32)),
            "m": lambda: placed(torch.rand(shape) < 0.5),
            "r": lambda: self._numbers((height, 1)),
            "c": lambda: self._numbers((1, width)),
            "a": lambda: self._numbers((min(height, 256), width)),
            "w": lambda: placed(self._numbers((width, width))),
            "a8": lambda: formats.quantise(self.get("a"), tg.f8e4m3fn, 1)[0],
            "a_scales": lambda: formats.quantise(self.get("a"), tg.f8e4m3fn, 1)[1],
            "w8": lambda: formats.quantise(self.get("w"), tg.f8e4m3fn, 0)[0],
            "w_scales": lambda: formats.quantise(self.get("w"), tg.f8e4m3fn, 0)[1],
            "turned": lambda: placed(self._numbers((width, height))),
            "heads": lambda: placed(self._numbers((height, width // 64, 64))),
            "maps": lambda: placed(self._numbers((height // 16, width // 4, 7, 7))),
            "runs": lambda: placed(self.get("x").unflatten(1, (-1, 32)).sort(descending=True).values.flatten(1)),
            "octets": lambda: placed(torch.randint(256, shape, dtype=torch.uint8)),
            "image": lambda: placed(torch.randint(256, (*shape, 3), dtype=torch.uint8)),
            "planes": lambda: placed(torch.randint(256, (3, *shape), dtype=torch.uint8)),
            "rows": lambda: torch.randperm(height),
            "table": lambda: torch.randperm(height // 16),
            "index": lambda: placed(torch.randint(width, shape)),
            "downward": lambda: placed(torch.rand(width, height).argsort().T),
            "anywhere": lambda: placed(torch.randint(height * width, shape)),
        }
        self.get = functools.cache(self._make)

    def _make(self, name: str) -> torch.Tensor:
        torch.manual_seed(list(self.makers).index(name))
        return self.makers[name]()

    def _numbers(self, shape: tuple[int, ...]) -> torch.Tensor:
        dtype = self.setting.dtype
        return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(256, shape, dtype=dtype)
