"""Kernels at the sizes that are timed: they use the instructions that they should, and assemble without spills."""

import re

import assembler
import ml_dtypes
import numpy as np
import pytest

import tegula as tg
from benchmarks import kernels
from tegula.targets.cuda.machines import ARCHS

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def tensor(*shape, dtype=BF16):
    """Aligned as a device's allocations are. No page of it is touched."""
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    memory = np.empty(size + 16, np.uint8)
    return memory[-memory.ctypes.data % 16 :][:size].view(dtype).reshape(shape)


def ptx_of(function, *args, arch, **constants):
    text = tg.jit(function).compile(*args, target="cuda", arch=arch, **constants).text("asm")
    assembler.check(text)
    assert ".local" not in text
    return text


def product(a, b):
    return a @ b


def in_tf32(a, b):
    return tg.matmul(a, b, precision="tf32")


def gated(x, gate, up):
    return tg.cast(tg.sigmoid(tg.matmul(x, gate, b_trans=True)) * tg.matmul(x, up, b_trans=True), x.dtype)


SQUARE = 4096, 4096
PRODUCTS = {
    "bf16": (product, [tensor(*SQUARE)] * 2, "bf16"),
    "both transposed": (product, [tensor(*SQUARE).T] * 2, "bf16"),
    "ragged": (product, [tensor(4001, 4104), tensor(4104, 3000)], "bf16"),
    "misaligned": (product, [tensor(4001, 4099), tensor(4099, 3001)], "bf16"),
    "narrow": (product, [tensor(1 << 20, 512), tensor(512, 16)], "bf16"),
    "f16": (product, [tensor(*SQUARE, dtype=np.float16)] * 2, "f16"),
    "int8": (product, [tensor(*SQUARE, dtype=np.int8)] * 2, "s8"),
    "fp8": (product, [tensor(*SQUARE, dtype=FP8), tensor(*SQUARE, dtype=FP8).T], "e4m3"),
    "tf32": (in_tf32, [tensor(*SQUARE, dtype=np.float32)] * 2, "tf32"),
    "two with an epilogue": (gated, [tensor(*SQUARE)] * 3, "bf16"),
    "tile level": (kernels.tiled_matmul, [tensor(*SQUARE) for _ in range(3)], "bf16"),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_products_on_hopper(case):
    function, args, kind = PRODUCTS[case]
    text = ptx_of(function, *args, arch="sm_90")
    assert re.search(rf"wgmma\.mma_async\S+\.{kind} ", text) and "cp.async.bulk.tensor" in text and "setmaxnreg" in text
    assert "mma.sync" not in text and ("wgmma.wait_group.sync.aligned 1" in text) == (kind != "e4m3")
    assert text.count(".entry") == 1 or case in ("misaligned", "int8", "tf32")  # those copy an operand first


@pytest.mark.parametrize("case", PRODUCTS)
def test_products_on_ampere(case):
    function, args, kind = PRODUCTS[case]
    text = ptx_of(function, *args, arch="sm_80")
    assert re.search(rf"mma\.sync\S+\.{kind.replace('e4m3', 'f16')}\.", text) and "ldmatrix" in text
    assert re.search(r"cp\.async\.wait_group [1-9]", text) or kind == "e4m3"


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_other_products_keep_their_precision(dtype):
    text = ptx_of(product, *[tensor(*SQUARE, dtype=dtype)] * 2, arch="sm_90")
    assert "mma" not in text and "cp.async" in text


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("channels", "rows"), [(128, 128), (64, 128), (80, 96), (256, 64)])
def test_attention_keeps_its_weights_in_registers(arch, channels, rows):
    text = ptx_of(
        kernels.attention, *[tensor(4, 32, 4096, channels)] * 3, arch=arch, BM=rows, BN=64 if channels > 128 else 128
    )
    assert not re.search(r"st\.shared\.(v4|b32)", text) or (arch, channels) == ("sm_80", 256)  # which has no room
    assert ("cp.async.bulk.tensor" if arch == "sm_90" else "cp.async.wait_group") in text


ROWS = {
    "softmax": (kernels.softmax, [tensor(16384, 4096, dtype=np.float32)]),
    "the longest row that stays": (kernels.rms_norm, [tensor(1024, 32768), tensor(32768)]),
    "long rows": (kernels.softmax, [tensor(1024, 131072, dtype=np.float32)]),
    "rows of a vocabulary": (kernels.softmax, [tensor(16, 151936, dtype=np.float32)]),
    "RMS norm": (kernels.rms_norm, [tensor(16384, 4096), tensor(4096)]),
    "SwiGLU": (kernels.swiglu, [tensor(8192, 8192)] * 2),
    "one row of weights": (product, [tensor(1, 1024), tensor(3072, 1024).T]),
    "top-k": (lambda x: tg.topk(x, 64), [tensor(1024, 32768, dtype=np.float32)]),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("case", ROWS)
def test_rows_are_read_sixteen_bytes_at_a_time(arch, case):
    function, args = ROWS[case]
    loads = set(re.findall(r"ld\.global(?:\.nc)?\.(\w+)", ptx_of(function, *args, arch=arch)))
    assert loads == {"v4"} or ("v4" in loads and case in ("top-k", "rows of a vocabulary"))  # stages have narrow parts


@pytest.mark.parametrize("length", [13, 1001, 4097, 20001, 32767])
def test_awkward_rows_do_not_spill(length):
    ptx_of(kernels.softmax, tensor(512, length, dtype=np.float32), arch="sm_90")
    ptx_of(kernels.rms_norm, tensor(512, length), tensor(length), arch="sm_80")


def test_a_short_middle_axis_is_reduced_within_threads():
    def unit_sums(x):
        return (sums := tg.sum(x, 1)) / tg.row_sum(sums)

    assert "bar.sync" not in ptx_of(unit_sums, tensor(2, 5, 37, dtype=np.float32), arch="sm_90")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ARCHS)
def test_every_architecture(arch):
    text = ptx_of(kernels.attention, *[tensor(1, 2, 300, 128)] * 3, arch=arch, BM=128)
    assert f".target {arch}" in text and (".version 8.1" in text or int(arch[3:]) > 90)  # which the oldest driver reads


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_later_architectures_have_clusters(arch):
    assert "st.async" in ptx_of(kernels.rms_norm, tensor(64, 100_000), tensor(100_000), arch=arch)


def test_tensor_types_stand_for_large_dense_tensors():
    Matrix = tg.Tensor[tg.bf16, ("N", "N")]
    assert "cp.async.bulk.tensor" in ptx_of(product, Matrix, Matrix, arch="sm_90")


def test_an_unknown_architecture():
    with pytest.raises(tg.LoweringError, match=r"(?s)'sm_75' is not a GPU.*sm_80"):
        tg.jit(product).compile(tensor(4, 4), tensor(4, 4), target="cuda", arch="sm_75")
