"""Exports give the original's results when they are read back, and the assembler accepts them."""

import functools
import inspect
import linecache
import math
import re
import warnings

import export_cases
import numpy as np
import pytest
from export_cases import CASES, normal
from exports import ARCHS, assemble, export, needs_assembler, read_back

import tegula as tg
from tegula import demo, plugins
from tools import ascend_operators

Out = tg.Mut[tg.Tensor]
KIB = {"a2": 192, "a3": 192, "a5": 248}


def copied(arguments):
    return [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]


def assert_close(got, want, label=""):
    if not tg.DType((want := np.asarray(want)).dtype).is_float:
        np.testing.assert_array_equal(got, want, err_msg=label)
    tolerance = 2e-5 if want.itemsize >= 4 else 2e-2
    np.testing.assert_allclose(np.float64(got), np.float64(want), tolerance, tolerance, err_msg=label)


def assert_reads_back(function, arguments, texts, folder, target="interpret", labels=(), **sizes):
    """Texts that differ only in their comments run once."""
    want = tg.jit(function).on("interpret")(*(theirs := copied(arguments)))
    want = [*(() if want is None else want if isinstance(want, tuple) else [want]), *theirs]
    for text in {text[text.index("\n") :]: text for text in texts}.values():
        got = read_back(text, folder, *(ours := copied(arguments)), target=target, **sizes) + ours
        for number, pair in enumerate(zip(got, want, strict=True)):
            assert_close(*pair, label=(*labels, *[""] * len(got))[number])


def family(expressions, on_tiles):
    """One function of all these samples. On tiles it is a single block, whose tiles are not full."""
    if not on_tiles:
        return ascend_operators.program(f"return ({', '.join(expressions.values())})")
    names = [name for name in "xyprcij" if re.search(rf"\b{name}\b", " ".join(expressions.values()))]
    capacity = {"r": [12, 1], "c": [1, 24]}
    lines = [f"outs = [tg.full([9, 20], 0.0) for _ in range({len(expressions)})]", "with tg.at():"]
    lines += [f"    t{name} = tg.load({name}, [0, 0], {capacity.get(name, [12, 24])})" for name in names]
    for number, expression in enumerate(expressions.values()):
        value = re.sub(r"(?<![.\w])([xyprcij])\b", r"t\1", expression).replace("tx, 0.75", "tg.fillpad(tx, 1), 0.75")
        lines.append(f"    tg.store(tg.cast({value}, tg.f32), [0, 0], outs[{number}])")
    return ascend_operators.program("\n".join([*lines, "return tuple(outs)"]))


@functools.cache
def programs():
    found = {name: (function, arguments, ()) for name, (function, *arguments) in CASES.items()}
    for name in "ELEMENTWISE", "REDUCTIONS", "EXPANSIONS":
        for level in "tensors", "tiles":
            expressions = getattr(ascend_operators, name)
            found[f"{name.lower()}-{level}"] = *family(expressions, level == "tiles"), tuple(expressions)
    table = ascend_operators.PAGE.read_text(encoding="utf-8")
    others = {name: text for name, text in ascend_operators.OTHERS.items() if f"`{name}` | yes" in table}
    found["other-operators"] = *family(others, on_tiles=False), tuple(others)
    for names, body in ascend_operators.STATEMENTS.items():
        if f"`{names.split()[0]}` | yes" in table:
            found[names.split()[0]] = *ascend_operators.program(body), ()
    return found


@functools.cache
def exported(name, arch):
    function, arguments, _ = programs()[name]
    return export(function, *arguments, arch=arch)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", programs())
def test_exports_read_back(name, tmp_path):
    function, arguments, labels = programs()[name]
    assert_reads_back(function, arguments, [exported(name, arch) for arch in ARCHS], tmp_path, labels=labels)


@pytest.mark.sampled(3)
@needs_assembler
@pytest.mark.parametrize("arch", ARCHS)
def test_the_assembler_accepts_each_export(arch, tmp_path):
    assemble([exported(name, arch) for name in programs()], arch, tmp_path)


def test_the_named_kernels_against_numpy(tmp_path, target):
    def run(name):
        arguments = copied(programs()[name][1])
        got = read_back(exported(name, "a3"), tmp_path, *arguments, target=target, blocks=2)
        return *map(np.float64, arguments), *got

    x, got = run("softmax")
    assert_close(got, np.exp(x) / np.exp(x).sum(-1, keepdims=True))
    x, weight, got = run("rms_norm")
    assert_close(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight, got)
    x, gate, up, down, got = run("swiglu")
    assert_close(got, (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down)
    x, cos, sin, got = run("rope")
    turned = (x[..., :10] + 1j * x[..., 10:]) * (cos + 1j * sin)
    assert_close(got, np.concatenate([turned.real, turned.imag], -1))
    a, b, got = run("ragged_matmul")
    assert_close(got, a @ b)


def matrix(*shape, dtype=tg.f32):
    return tg.Tensor[dtype, shape]


NAMED = {
    "softmax": ([matrix("M", "N")], {"M": 70, "N": 333}),
    "rms_norm": ([matrix("M", "N"), matrix("N")], {"M": 1, "N": 1}),
    "swiglu": ([matrix("M", 8), matrix(8, "H"), matrix(8, "H"), matrix("H", 8)], {"M": 3, "H": 70}),
    "ragged_matmul": ([matrix("M", "K"), matrix("K", "N"), matrix("M", "N")], {"M": 33, "K": 257, "N": 5}),
}
LARGE = {
    "softmax": [matrix(4096, 50257, dtype=tg.bf16)],
    "rms_norm": [matrix(8, 512, 4096, dtype=tg.f16), matrix(4096, dtype=tg.f16)],
    "swiglu": [matrix(*shape, dtype=tg.bf16) for shape in [(999, 4096), (4096, 11008), (4096, 11008), (11008, 4096)]],
    "rope": [matrix(2048, 32, 128), matrix(2048, 1, 64), matrix(2048, 1, 64)],
    "many_temporaries": [matrix(1000, 3000), matrix(1000, 3000)],
    "column_statistics": [matrix(5000, 5000)],
    "large_tiles": [matrix(1000, 1000), matrix(1000, 1000)],
}


@pytest.mark.parametrize("name", NAMED)
def test_named_sizes_become_parameters(name, tmp_path):
    function, (types, sizes) = getattr(export_cases, name), NAMED[name]
    shapes = (tg.types.annotations.declared(kind).shape for kind in types)
    arguments = [normal(*(sizes.get(size, size) for size in shape)) / 4 for shape in shapes]
    assert_reads_back(function, arguments, [export(function, *types)], tmp_path, "cpu", **sizes)


@pytest.mark.sampled(3)
@needs_assembler
@pytest.mark.parametrize("arch", ARCHS)
def test_the_assembler_finds_room_for_any_size(arch, tmp_path):
    typed = [*LARGE.items(), *((name, types) for name, (types, _) in NAMED.items())]
    assemble([export(getattr(export_cases, name), *types, arch=arch) for name, types in typed], arch, tmp_path)


@pytest.mark.parametrize("name", LARGE)
def test_tiles_are_aligned_and_fit(name):
    for arch in "a3", "a5":
        text = export(getattr(export_cases, name), *LARGE[name], arch=arch)
        room = {"vec": KIB[arch], "mat": 512, "left": 64, "right": 64, "acc": 256 if arch == "a5" else 128}
        tiles = re.findall(r"tile_buf<(\w+), (\d+)x(\d+)x\D+(\d+)(.*)>", text)
        assert tiles
        for space, rows, columns, bits, rest in tiles:
            rows, columns, size = int(rows), int(columns), int(bits) // 8
            assert rows * columns * size <= room[space] * 1024
            if space == "vec":
                assert (rows if "col_major" in rest else columns) * size % 32 == 0
            else:
                assert rows % 16 == columns % 16 == 0


def instructions(text):
    return re.findall(r"pto\.(t[\w.]+) ins", text)


def test_native_operators_stay_whole():
    steps = ["tload", "trowmax", "trowexpandsub", "texp", "trowsum", "trowexpanddiv", "tstore"]
    assert instructions(exported("softmax", "a3")) == steps
    table = ascend_operators.PAGE.read_text(encoding="utf-8")
    for name in [*ascend_operators.EXPANSIONS, "row_argmax", "col_sum", "rem", "rsqrt", "recip", "relu", "lrelu"]:
        if not name.endswith(("expdif", "clone")):
            assert f"`{name}` | yes | yes | `t{name.replace('_', '')}` |" in table


def test_tiles_are_placed_and_moved():
    text = exported("placed", "a3")
    moves = re.findall(r"pto\.(tload|tmov|tmatmul\S*) .* outs\(.* !([a-z]+)", text)
    staged = [
        ("tload", "mat"),
        ("tmov", "bias"),
        ("tload", "mat"),
        ("tmov", "left"),
        ("tload", "mat"),
        ("tmov", "right"),
    ]
    assert moves == [*staged, ("tmatmul.bias", "acc")]
    assert text.count("func.func") == text.count("kernel_kind<cube>") == 1


def test_a_loop_of_products_is_one_kernel():
    for name in "ragged_matmul", "padded_matmul":
        assert "scratch" not in (text := exported(name, "a3")) and text.count("func.func") == 1


def test_padding_that_is_stored_meets_an_infinity(tmp_path):
    def padded(a, b, out: tg.Mut[tg.Tensor]):
        with tg.at():
            acc = tg.full([16, 16], 0.0)
            for k in range(0, 8, 4):
                acc = tg.matmul_acc(acc, tg.load(a, [0, k], [16, 4], pad=0), tg.load(b, [k, 0], [4, 16], pad=0))
            tg.store(acc, [0, 0], out)

    a, b, out = (np.ones(shape, np.float32) for shape in [(5, 8), (8, 16), (16, 16)])
    b[1, 2] = np.inf
    read_back(export(padded, a, b, out), tmp_path, a, b, out)
    assert np.isinf(out[:5, 2]).all() and np.isnan(out[5:, 2]).all() and not out[5:, 3:].any()


def test_a_carried_tile_stays_on_the_chip():
    assert "scratch" not in (text := exported("running_sums", "a3")) and text.count("func.func") == 1


def test_blocks_with_atomics_run_one_after_another():
    """Reading back on the interpreter finds a race, if there is one. The product keeps its three blocks."""
    kernels = exported("contended", "a3").split("func.func")[1:]
    turns = [("cube" in text, re.search(r"scf.for .* to (\S+) step", text)[1]) for text in kernels]
    assert {count for is_cube, count in turns if is_cube} == {"%c.3"} and turns[-1] == (False, "%c.1")


def test_products_in_a_loop_of_unknown_length(tmp_path):
    with pytest.warns(RuntimeWarning, match="products run on the vector unit") as caught:
        text = export(export_cases.attention, *[matrix("S", 8)] * 4)
    assert "for j in range" in linecache.getline(caught[0].filename, caught[0].lineno)
    assert_reads_back(export_cases.attention, [*normal(4, 21, 8)], [text], tmp_path, S=21)


def test_kernels_share_their_scratch_memory():
    def scratch(length):
        text = export(export_cases.attention, *[matrix(length, 8)] * 4)
        return int(re.search(r"f32\[(\d+)\], scratch", text)[1])

    assert scratch(256) == 4 * scratch(64)


@needs_assembler
def test_the_assembler_finds_room_for_tiles_of_many_sizes(tmp_path):
    assemble([export(demo.attention, *[matrix(1, 2, 200, 16)] * 3)], "a3", tmp_path)


def test_the_table_is_up_to_date():
    is_current = ascend_operators.PAGE.read_text(encoding="utf-8") == ascend_operators.page()
    assert is_current, "run python tools/ascend_operators.py"


@pytest.mark.parametrize(
    "name", ["sin", "cos", "tanh", "erf", "expm1", "log1p", "exp2", "log2", "floor", "ceil", "round"]
)
def test_formulas_keep_their_precision(name, tmp_path):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 2**20 - 1, 1500), np.arange(1, 2**19, 997) * np.pi / 2, np.arange(9) / 2]
    )
    x = np.float32([*sizes, *-sizes, np.inf, -np.inf, np.nan, *([] if name in ("sin", "cos") else [3e38, -3e38])])
    operator = getattr(tg, name)
    (got,) = read_back(export(lambda x: operator(x), x), tmp_path, x, target="interpret")
    with np.errstate(all="ignore"):
        want = np.float32((np.vectorize(math.erf) if name == "erf" else getattr(np, name))(np.float64(x)))
    np.testing.assert_allclose(got, want, rtol=4 * 2.0**-23, atol=1e-37)


def test_a_huge_angle_gives_nan(tmp_path):
    text = export(lambda x: tg.sin(x), x := np.float32([2**20, -1e9]))
    assert "2**20" in text and np.isnan(read_back(text, tmp_path, x)).all()


def tile_program(line):
    return ascend_operators.program(
        f"with tg.at():\n    t, u = tg.load(x, [0, 0], [9, 20]), tg.load(i, [0, 0], [9, 20])\n    {line}"
    )


def compiled(line, arch):
    function, arguments = tile_program(line)
    return function.compile(*arguments, target="ascend", arch=arch).text("pto")


@pytest.mark.parametrize("call", ["div(t, t", "recip(t", "log(t", "rem(t, t", "fmod(t, t"])
def test_high_precision_is_for_a5(call, tmp_path):
    line = f"tg.store(tg.{call}, high_precision=True), [0, 0], out)"
    for arch in "a2", "a3":
        with pytest.warns(RuntimeWarning, match=f"{arch} ignores high_precision") as caught:
            assert "precision" not in compiled(line, arch)
        assert caught[0].lineno == 4
    with warnings.catch_warnings(action="error"):
        assert "precisionType" in compiled(line, "a5")
        assert "precisionType" not in compiled(line.replace("True", "False"), "a5")


@needs_assembler
def test_the_assembler_accepts_what_only_a5_has(tmp_path):
    calls = [f"{call}, high_precision=True)" for call in ("div(t, t", "recip(t", "log(t", "rem(t, t", "fmod(t, t")]
    calls += ["rsqrt(t, t + 1)", "matmul(tg.cast(t, tg.f8e4m3fn), tg.cast(t, tg.f8e4m3fn), b_trans=True)"]
    assemble([compiled(f"tg.store(tg.{call}, [0, 0], out)", "a5") for call in calls], "a5", tmp_path)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("tg.rem(tg.cast(t, tg.f16), tg.cast(t, tg.f16))", "rem takes f32 or i32, not f16"),
        ("tg.fmod(u, u)", "fmod takes f32, not i32"),
        ("tg.rems(u, 2**24 + 1)", r"must lie in \[-2\*\*24"),
        ("tg.rems(tg.set_validshape(t, [rows[0], 20]), 3.0)", "provably not empty"),
        ("tg.rem(t, t + 1, t)", "scratch of rem cannot be a source"),
        ("tg.rem(t, t, tg.set_validshape(t + 1, [rows[0], 20]))", "provably large enough"),
        ("tg.cast(tg.cast(t, tg.f8e4m3fn), tg.f32)", "a tile of f8e4m3fn"),
    ],
)
def test_limits_of_the_older_chips(value, message):
    line = f"tg.store({value}, [0, 0], out)"
    for arch in "a2", "a3":
        with pytest.raises(tg.LoweringError, match=message) as caught:
            compiled(line, arch)
        assert caught.value.location.line == 4
    assert "func.func" in compiled(line, "a5")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = x + 1\nreturn tg.sort(y)[0] * 2", "cannot export"),
        ("y = x + 1\nreturn tg.cast(y, tg.f64) * 2", r"a tile of f64 to Ascend \(in tg.cast\)"),
        ("y = i + 1\nreturn tg.sum(tg.cast(y, tg.i64) * y)", "a reduction of i64"),
        ("y = x + 1\nreturn y[: rows[0]] * 2", "shape depends on the data"),
        ("for n in tg.spmd(rows[0]):\n    out[n, :20] = tg.relu(x[n] @ w)", "number of blocks"),
        ("y = x + 1\nreturn tg.exp(y, high_precision=True)", "exp with high_precision"),
        ("y = i + 1\nreturn tg.matmul(y, j, b_trans=True)", "a product of i32"),
        ("y = x + 1\nprint(y)", "print"),
        ("y = x + 1\nreturn tg.cast(y, tg.f4e2m1x2, 'floor')", "cannot export"),
    ],
)
def test_what_cannot_be_exported(body, message):
    function, arguments = ascend_operators.program(body)
    with pytest.raises(tg.LoweringError, match=f"(?s){message}") as caught:
        function.compile(*arguments, target="ascend")
    assert caught.value.location.line == 3


def test_an_unused_tensor_needs_a_type_too():
    with pytest.raises(tg.LoweringError, match="f8e5m2"):
        export(lambda x, unused: x + 1, matrix(3), matrix(3, dtype=tg.f8e5m2))


def test_the_target_only_exports():
    function = tg.jit(export_cases.softmax)
    with pytest.raises(tg.LoweringError, match="a2 a3 a5"):
        function.compile(normal(2, 3), target="ascend", arch="a4")
    with pytest.raises(tg.LoweringError, match="cannot run"):
        function.on("ascend")(normal(2, 3))
    with pytest.raises(tg.ArgumentError, match='target="ascend"'):
        function.compile(normal(2, 3), arch="neon").text("pto")


def test_a_check_fails_now_or_is_listed():
    with pytest.raises(tg.BoundsError, match="index 5 is outside"):
        export(lambda x: x[5] + 1, normal(3, 2))
    line = inspect.currentframe().f_lineno + 1
    text = export(lambda x, row: x[row] + 1, normal(3, 2), 1)
    assert "assertion failed" in exported("steered", "a3")
    assert re.search(rf"// Assumes at test_ascend_export.py:{line} .* is outside axis 0", text)


def test_names_stay_text(module_from, tmp_path):
    source = "def größe(é, result, c, _0):\n    return é[_0] + result[0] + c[0][0]\n"
    function, x = module_from(source.encode(), "two\nlines.py").größe, normal(2, 3)
    arguments = [x, [x + 1][0], [x * 2], 1]
    text = export(function, *arguments)
    assert all(line.isascii() or line.startswith("//") for line in text.splitlines())
    assert_close(*read_back(text, tmp_path, x, x + 1, x * 2, 1), x[1] + x[0] * 3 + 1)


def test_a_plugin_lays_out_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    plugins.register(plugin := plugins.Plugin("columns"))
    answer = tg.Layout((9, 5), (1, 9))
    plugin.representation("ascend")(lambda tensor: answer if tensor.name == "w" else None)
    x, w = normal(4, 9), normal(9, 5)
    text = export(lambda x, w: x @ w + tg.col_sum(w), x, w)
    assert "%w: f32[9, 5] with strides [1, 9]" in text
    assert_close(*read_back(text, tmp_path, x, w.T.copy()), x @ w + w.sum(0))
    answer = "fractal"
    with pytest.raises(tg.LoweringError, match="represents w on Ascend as 'fractal'"):
        export(lambda w: w + 1, w)
