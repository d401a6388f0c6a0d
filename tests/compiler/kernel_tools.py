"""Kernels made from text, their meaning in plain NumPy, and what the tests of the compiler share."""

import linecache
import textwrap
import types

import numpy as np

import tegula as tg
from tegula.targets.cpu.machines import cpu_machine, runs_here

ARCHS = [arch for arch in ("host", "avx512", "avx2", "sse2", "neon") if runs_here(cpu_machine(arch))]


def _kept(reduction, axis):
    return lambda x: reduction(x, axis, keepdims=True)


def _along(reduction):
    return lambda x, axis=None, keepdims=False: reduction(x, axis, keepdims=keepdims)


NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in ("abs", "arange", "exp", "full", "where")},
    **{name: _along(getattr(np, name)) for name in ("amax", "amin", "argmax", "mean", "sum")},
    i32=np.int32,
    f32=np.float32,
    f64=np.float64,
    cast=lambda x, dtype: x.astype(dtype),
    col_max=_kept(np.max, 0),
    col_sum=_kept(np.sum, 0),
    row_max=_kept(np.max, -1),
    row_sum=_kept(np.sum, -1),
    concat=lambda parts, axis=-1: np.concatenate(parts, axis),
    gather=lambda x, index, axis=-1: np.take_along_axis(x, index, axis),
    matmul_acc=lambda acc, a, b: acc + a @ b,
    permute=np.transpose,
    spmd=range,
)


def function(parameters, body, operators=tg):
    """A Python function whose `tg` is `operators`. Its parameters can be annotated with `Mut` and `MutList`."""
    source = f"def kernel({parameters}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
    file = f"<kernel {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"tg": operators, "Mut": tg.Mut[tg.Tensor], "MutList": tg.Mut[list[tg.Tensor]]}
    exec(compile(source, file, "exec"), scope)
    return scope["kernel"]


def kernel(parameters, body, arch="host"):
    return tg.jit(function(parameters, body)).on("cpu", arch=arch)


def whole_numbers(*shape, dtype=np.float32, seed=0):
    """From -2 to 2, so that sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def each_array(change, value):
    if isinstance(value, list | tuple):
        return [each_array(change, item) for item in value]
    return change(value) if isinstance(value, np.ndarray) else value


def assert_same(got, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif expected is not None:
        np.testing.assert_array_equal(np.asarray(got, np.float64), np.asarray(expected, np.float64), strict=True)


def check_against_numpy(parameters, body, calls, place=np.copy, arch="host"):
    """One compiled function makes each call. It must return, and leave in its arguments, what NumPy does."""
    compiled, reference = kernel(parameters, body, arch), function(parameters, body, NUMPY)
    for arguments in calls:
        ours, theirs = each_array(place, arguments), each_array(np.copy, arguments)
        assert_same([compiled(*ours), ours], [reference(*theirs), theirs])
