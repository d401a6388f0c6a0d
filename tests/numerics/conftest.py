"""Every test here runs on the interpreter, on this machine's widest instructions, and on AVX2."""

import platform

import numpy as np
import pytest

import tegula as tg


@pytest.fixture(params=["interpret", "host", "avx2"])
def jit(request):
    """`tg.jit`, bound to each of them in turn."""
    if request.param == "interpret":
        return lambda function: tg.jit(function).on("interpret")
    if request.param == "avx2" and platform.machine() != "x86_64":
        pytest.skip("AVX2 needs an x86 processor")
    return lambda function: tg.jit(function).on("cpu", arch=request.param)


@pytest.fixture(autouse=True)
def quiet_references():
    """The references meet overflow and NaN on purpose."""
    with np.errstate(all="ignore"):
        yield
