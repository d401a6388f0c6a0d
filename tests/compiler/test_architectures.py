"""Each instruction set gets code that uses its own instructions, whatever the host is."""

import numpy as np
import pytest
from kernel_tools import kernel

import tegula as tg
from tegula import demo


def matrix(dtype, rows=100):
    return np.zeros((rows, 100), dtype.numpy)


def instructions(compiled, *arguments, arch):
    """The name of each instruction, and each x86 one with the kind of its first vector register."""
    lines = [line.split() for line in compiled.compile(*arguments, arch=arch).text("asm").splitlines()]
    names = {words[0].partition(".")[0] for words in lines if words}
    return names | {f"{words[0]} {kind}" for words in lines for kind in ("ymm", "zmm") if kind in "".join(words[1:])}


@pytest.mark.parametrize(
    ("arch", "wanted"),
    [
        ("neon", "fmla"),
        ("neon-bf16", "fmla"),
        ("sse2", "mulps"),
        ("avx2", "vfmadd213ps ymm"),
        ("avx512", "vfmadd213ps zmm"),
    ],
)
def test_softmax_and_attention(arch, wanted):
    heads = np.zeros((2, 2, 200, 64), np.float32)
    assert wanted in instructions(demo.softmax, matrix(tg.f32), arch=arch)
    assert wanted in instructions(demo.attention, heads, heads, heads, arch=arch)


@pytest.mark.parametrize(
    ("arch", "wanted", "absent"),
    [
        ("neon", "fmla", "bfdot"),
        ("neon-bf16", "bfdot", "vdpbf16ps"),
        ("avx2", "vfmadd231ps ymm", "vfmadd231ps zmm"),
        ("avx512", "vfmadd231ps zmm", "vdpbf16ps"),
        ("avx512-bf16", "vdpbf16ps zmm", "bfdot"),
    ],
)
def test_tiled_matmul(arch, wanted, absent):
    found = instructions(demo.matmul, *(matrix(tg.bf16) for _ in range(3)), arch=arch)
    assert wanted in found and absent not in found


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize(
    ("arch", "dtype", "wanted"),
    [
        ("neon", tg.f32, "fmla"),
        ("neon-bf16", tg.bf16, "bfdot"),
        ("neon-bf16", tg.i8, "sdot"),
        ("sse2", tg.i8, "pmaddwd"),
        ("avx2", tg.i8, "vpmaddwd ymm"),
        ("avx512", tg.i8, "vpmaddwd zmm"),
        ("avx512-bf16", tg.bf16, "vdpbf16ps zmm"),
        ("avx512-bf16", tg.i8, "vpdpbusd zmm"),
    ],
    ids=str,
)
def test_products(arch, dtype, wanted, rows):
    assert wanted in instructions(kernel("a, b", "return a @ b.T"), matrix(dtype, rows), matrix(dtype), arch=arch)
