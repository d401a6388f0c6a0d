"""The processors that the CPU back end writes code for."""

from __future__ import annotations

import functools
import os

import llvmlite.binding as llvm

from tegula.schedule.machine import Machine, Product
from tegula.types.dtypes import bf16, i4, i8, i16, u8
from tegula.types.errors import LoweringError

_AVX2 = "+sse4.2,+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_NAMED = {
    "sse2": ("x86_64", "x86-64", "+sse2"),
    "avx2": ("x86_64", "haswell", _AVX2),
    "avx512": ("x86_64", "skylake-avx512", _AVX512),
    "avx512-bf16": ("x86_64", "cooperlake", f"{_AVX512},+avx512vnni,+avx512bf16"),
    "neon": ("aarch64", "generic", "+neon"),
    "neon-bf16": ("aarch64", "generic", "+neon,+dotprod,+bf16"),
}


def _family(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


@functools.cache
def cpu_machine(arch: str | None = None) -> Machine:
    """The host's processor, or a named instruction set. `TEGULA_CPU_ARCH` names the default."""
    arch = arch or os.environ.get("TEGULA_CPU_ARCH") or "host"
    triple = llvm.get_process_triple()
    if arch == "host":
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    elif arch in _NAMED:
        family, cpu, features = _NAMED[arch]
        triple = triple if _family(triple) == family else f"{family}-unknown-linux-gnu"
    else:
        raise LoweringError(f"{arch!r} is not a CPU that Tegula knows", f"use one of: host {' '.join(_NAMED)}")
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    is_arm = _family(triple) == "aarch64"
    lanes = 16 if has >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"} else 8 if has >= {"avx2", "fma"} else 4
    products = {}
    if (lanes == 16 and "avx512bf16" in has) or (is_arm and "bf16" in has):
        products[bf16] = Product(bf16, 2)
    if not is_arm:
        products |= dict.fromkeys((i8, u8, i16), Product(i16, 2))
    if (lanes == 16 and "avx512vnni" in has) or (lanes == 8 and "avxvnni" in has) or (is_arm and "dotprod" in has):
        products[i8] = Product(i8, 4, biased=not is_arm)
    if i8 in products:
        products[i4] = products[i8]
    registers = 32 if is_arm or lanes == 16 else 16
    unroll = 4 if is_arm or lanes >= 8 else 2
    return Machine(triple, cpu, features, lanes, registers, products, os.cpu_count() or 1, unroll)


def runs_here(machine: Machine) -> bool:
    """Whether this process can run code for `machine`."""
    host = cpu_machine("host")
    wanted = (feature[1:] for feature in machine.features.split(",") if feature.startswith("+"))
    return machine.triple == host.triple and all(host.has(name) or name == "neon" for name in wanted)
