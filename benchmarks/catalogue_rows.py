"""The rows of the catalogue's benchmark: a text for Tegula, one for PyTorch and one for NumPy.

The names in a text are the inputs of `catalogue_inputs`. What a text gives is its last line, or else `out`.
"""

import re
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import formats, orderings
from benchmarks.contest import Contest, Options

TILE = "32, 256"
MOVE_NO_DATA = {
    *("create_tensor", "const", "dim", "max", "min"),  # they allocate, or work on scalars
    *("at", "dump_tag", "get_block_idx", "get_block_num", "get_subblock_idx", "no_dep", "spmd_submit", "submit"),
    *("aic_initialize_pipe", "aiv_initialize_pipe"),
}


class Row(NamedTuple):
    name: str
    tegula: str
    torch: str
    numpy: str | None = None
    is_random: bool = False  # the peers give other numbers, so the reference is Tegula's interpreter


def row(tegula: str, torch: str, numpy: str | None = "", name: str = "") -> Row:
    """Unless it is given or `None`, NumPy's text is PyTorch's."""
    numpy = torch.replace("torch.", "np.") if numpy == "" else numpy
    return Row(name or tegula.replace("tg.", ""), tegula, torch, numpy)


def same(names: str, operands: str) -> list[Row]:
    """Functions with one name everywhere."""
    return [row(f"tg.{name}({operands})", f"torch.{name}({operands})") for name in names.split()]


def blocked(name: str, body: str, torch: str, numpy: str | None = "", tile: str = TILE) -> Row:
    """A kernel with a block for each tile of `out`, at `at`. `X` and `Y` are tiles of `x` and `y`."""
    loads = [f"{x} = tg.load({x.lower()}, at, [height, width])" for x in "XY" if re.search(rf"\b{x}\b", body)]
    lines = ["at = [down * height, across * width]", *loads, textwrap.dedent(body).strip()]
    grid = "for down, across in tg.spmd(tg.cdiv(out.shape[0], height), tg.cdiv(out.shape[1], width)):"
    text = f"height, width = {tile}\n{grid}\n" + textwrap.indent("\n".join(lines), "    ")
    return row(text, torch, numpy, f"{name}, in tiles")


def tiles(value: str, torch: str, tile: str = TILE) -> Row:
    return blocked(value.replace("tg.", ""), f"tg.store({value}, at, out)", torch, tile=tile)


def reduction(name: str, peer: str, axis: int) -> Row:
    return row(f"tg.{name}(u)", f"torch.{peer}(u, {axis}, keepdims=True)")


def expansions(side: str, v: str) -> list[Row]:
    symbols, calls = {"add": "+", "sub": "-", "mul": "*", "div": "/"}, {"max": "maximum", "min": "minimum"}
    texts = {name: f"x {symbol} {v}" for name, symbol in symbols.items()} | {"expdif": f"torch.exp(x - {v})"}
    texts |= {name: f"torch.{call}(x, {v})" for name, call in calls.items()}
    plain = row(f"tg.{side}_expand(x, {v})", f"{v}.expand(x.shape).clone()", f"np.broadcast_to({v}, x.shape).copy()")
    return [plain, *(row(f"tg.{side}_expand_{name}(x, {v})", text) for name, text in texts.items())]


def copy(tegula: str, view: str) -> Row:
    """A function's result has memory of its own, so the peers copy their views."""
    return row(tegula, f"{view}.clone(memory_format=torch.contiguous_format)", f"{view}.copy()")


VARIED = [
    row("tg.neg(x)", "-x"),
    row("tg.add(x, y)", "x + y"),
    row("x * r", "x * r"),
    row("x * c", "x * c"),
    row("tg.where(m, x, y)", "torch.where(m, x, y)"),
    row("tg.cmp(x, y, 2)", "x < y"),
    row("tg.cast(x, tg.f16)", "x.half()", "x.astype(np.float16)"),
    *same("sum amax argmax", "x"),
    *same("sum amax argmax cumsum", "x, 0"),
    *same("sum amax argmax cumsum", "x, 1"),
    copy("tg.transpose(x)", "x.T"),
    row("tg.concat([x, y], 0)", "torch.concatenate([x, y], 0)"),
    row("tg.concat([x, y], 1)", "torch.concatenate([x, y], 1)"),
    row("tg.gather(x, index)", "x.gather(1, index)", "np.take_along_axis(x, index, 1)"),
    row("tg.gather_row(x, rows)", "x.index_select(0, rows)", "x.take(rows, 0)"),
    row("tg.sort(x)[0]", "x.sort().values", "np.sort(x)"),
    row("out[...] = x", "out[...] = x"),
]
"""These run in other dtypes and layouts as well."""

CREATION = [
    row("tg.arange(len(x) * x.shape[1])", "torch.arange(len(x) * x.shape[1], dtype=torch.int32)"),
    row("tg.full(x.shape, 2.0)", "torch.full(x.shape, 2.0, dtype=torch.float32)"),
    row("tg.tri(x.shape)", "torch.ones(x.shape, dtype=torch.bool).tril_()", "np.tri(*x.shape, dtype=bool)"),
    Row("random", "tg.random(x.shape, 1)", "torch.rand(x.shape)", "GENERATOR.random(x.shape, np.float32)", True),
]

ELEMENTWISE = [
    *same("abs ceil cos exp exp2 expm1 floor isnan round sin tanh", "x"),
    *same("log log1p log2 sqrt", "p"),
    *same("maximum minimum fmod", "x, p"),
    *(row(f"tg.{name}(x, p)", f"x {symbol} p") for name, symbol in [("sub", "-"), ("mul", "*"), ("div", "/")]),
    *(row(f"tg.{name}(x, p)", f"x {symbol} p") for name, symbol in [("floordiv", "//"), ("mod", "%"), ("rem", "%")]),
    *(row(f"tg.{name}(i, j)", f"i {symbol} j") for name, symbol in [("and_", "&"), ("or_", "|"), ("xor", "^")]),
    *(row(f"tg.{name}(i, j)", f"i {symbol} j") for name, symbol in [("shl", "<<"), ("shr", ">>"), ("floordiv", "//")]),
    *(row(f"tg.{name}(i, 3)", f"i {symbol} 3") for name, symbol in [("ands", "&"), ("ors", "|"), ("xors", "^")]),
    *(row(f"tg.{name}(i, 3)", f"i {symbol} 3") for name, symbol in [("shls", "<<"), ("shrs", ">>"), ("mod", "%")]),
    row("tg.cdiv(i, j)", "-(-i // j)"),
    row("tg.not_(i)", "~i"),
    row("tg.pow(p, x)", "p**x"),
    row("tg.addc(x, y, p)", "x + y + p"),
    row("tg.fma(x, y, p)", "torch.addcmul(p, x, y)", "x * y + p"),
    row("tg.subc(x, y, p)", "x - y + p"),
    row("tg.addsc(x, 2.0, y)", "x + 2.0 + y"),
    row("tg.subsc(x, 2.0, y)", "x - 2.0 + y"),
    row("tg.cmps(x, 0.5, 2)", "x < 0.5"),
    row("tg.clamp(x, -1.0, 1.0)", "x.clip(-1.0, 1.0)"),
    row("tg.maximums(x, 0.5)", "x.clip(0.5, None)"),
    row("tg.minimums(x, 0.5)", "x.clip(None, 0.5)"),
    row("tg.fmods(x, 0.75)", "torch.fmod(x, 0.75)"),
    row("tg.rems(x, 0.75)", "x % 0.75"),
    row("tg.erf(x)", "torch.erf(x)", None),
    row("0.5 * x * (1 + tg.erf(x * 0.7071067811865476))", "functional.gelu(x)", None, "GELU by erf"),
    row("tg.recip(p)", "torch.reciprocal(p)"),
    row("tg.rsqrt(p)", "torch.rsqrt(p)", "1 / np.sqrt(p)"),
    row("tg.sigmoid(x)", "torch.sigmoid(x)", "1 / (1 + np.exp(-x))"),
    row("tg.relu(x)", "torch.relu(x)", "np.maximum(x, 0)"),
    row("tg.lrelu(x)", "functional.leaky_relu(x)", "np.maximum(x, 0.01 * x)"),
    row("tg.prelu(x, c)", "functional.prelu(x, c[0])", "np.where(x > 0, x, x * c)"),
    row("tg.sel(m, x, y)", "torch.where(m, x, y)"),
    row("tg.select(m, x, y)", "torch.where(m, x, y)"),
    row("tg.sels(m, x, 1.0)", "torch.where(m, x, 1.0)"),
    row("tg.cast(x, tg.i32)", "x.int()", "x.astype(np.int32)"),
    row("tg.cast(x, tg.bf16)", "x.bfloat16()", None),
    *expansions("row", "r"),
    *expansions("col", "c"),
    row("tg.expand_clone(c, x)", "c.expand(x.shape).clone()", "np.broadcast_to(c, x.shape).copy()"),
    row("tg.expands(x, 2.0)", "torch.full_like(x, 2.0)"),
]

REDUCTIONS = [
    *same("amin argmin mean prod", "u, 1"),
    *(
        reduction(f"{side}_{name}", f"a{name}" if name in ("max", "min") else name, axis)
        for side, axis in [("row", 1), ("col", 0)]
        for name in ("sum", "prod", "max", "min", "argmax", "argmin")
    ),
    row("tg.reduce(lambda a, b: tg.maximum(a, b), x, -1e30)", "torch.amax(x, 1)", name="reduce by maximum"),
    row("tg.sum(maps, 0)", "maps.sum(0)"),
]

SHAPES = [
    copy("tg.reshape(x, [-1, 16])", "x.reshape(-1, 16)"),
    copy("tg.slice(x, [1, 1], [len(x) - 2, x.shape[1] - 2])", "x[1:-1, 1:-1]"),
    copy("x[:, ::2]", "x[:, ::2]"),
    row("x[:, ::-1]", "x.flip(1)", "x[:, ::-1].copy()"),
    row("tg.reinterpret_view(i, tg.u8)", "i.view(torch.uint8).clone()", "i.view(np.uint8).copy()"),
    row("tg.permute(image, [2, 0, 1])", "image.permute(2, 0, 1).contiguous()", "image.transpose(2, 0, 1).copy()"),
    row("tg.permute(planes, [1, 2, 0])", "planes.permute(1, 2, 0).contiguous()", "planes.transpose(1, 2, 0).copy()"),
    row("tg.permute(heads, [1, 0, 2])", "heads.permute(1, 0, 2).contiguous()", "heads.transpose(1, 0, 2).copy()"),
    row("tg.permute(maps, [2, 3, 0, 1])", "maps.permute(2, 3, 0, 1).contiguous()", "maps.transpose(2, 3, 0, 1).copy()"),
    row("tg.assemble(out, x[1:, 1:], [1, 1])", "out[1:, 1:] = x[1:, 1:]"),
    row("out[:, ::2] = x[:, : x.shape[1] // 2]", "out[:, ::2] = x[:, : x.shape[1] // 2]"),
    row("out.T[...] = turned", "out.T[...] = turned"),
]

PRODUCTS = [
    row("tg.matmul(a, w)", "a @ w"),
    row("tg.matmul(x[:4], w)", "x[:4] @ w"),
    row("tg.matmul_acc(a, a, w)", "torch.addmm(a, a, w)", "a + a @ w"),
    row("tg.matmul_bias(a, w, c)", "torch.addmm(c, a, w)", "a @ w + c"),
    row("tg.batch_matmul(heads, heads, b_trans=True)", "heads @ heads.swapaxes(1, 2)"),
    row("tg.gemv(x, c[0])", "x @ c[0]"),
    row("tg.gemv(r[:, 0], x)", "r[:, 0] @ x"),
    row("tg.gemv_acc(c, r.T, x)", "torch.addmm(c, r.T, x)", "c + r.T @ x"),
    row("tg.gemv_bias(r.T, x, c)", "torch.addmm(c, r.T, x)", "r.T @ x + c"),
]

_MX, _MX_PEER = "a8, a_scales, w8, w_scales", "dequantised(a8, codes(a_scales)) @ dequantised(w8, codes(w_scales), 0)"
_QUANTISED = """\
blocks = x.unflatten(1, (-1, 32))
factors = torch.exp2(9.0 - torch.frexp(blocks.abs().amax(2, keepdim=True)).exponent)
(blocks * factors).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn).view(torch.int8)"""
MICROSCALING = [
    row("tg.dequant_mx(a8, a_scales, tg.bf16)", "dequantised(a8, codes(a_scales))", None),
    row(f"tg.matmul_mx_acc(a, {_MX})", f"a + {_MX_PEER}", None, "matmul_mx_acc"),
    row(f"tg.matmul_mx_bias({_MX}, c)", f"c + {_MX_PEER}", None, "matmul_mx_bias"),
    row("tg.reinterpret_view(tg.quant_mx(x)[0], tg.i8)", _QUANTISED, None, "quant_mx"),
    row(
        "spare = [tg.create_tensor([len(x), x.shape[1] // 32], tg.f32) for _ in range(2)]\n"
        "tg.quant_mx_raw(x, spare[0], spare[1])[0]",
        _QUANTISED,
        None,
        "quant_mx_raw",
    ),
    row(
        "tg.tmov_x2zz(octets, tg.create_tensor(octets.shape, tg.u8), 1, len(octets), octets.shape[1])",
        "octets.reshape(len(octets) // 16, 16, -1, 2).swapaxes(1, 2).reshape(octets.shape)",
        name="tmov_x2zz",
    ),
]

INDEXED = [
    row("tg.gather(x, downward, 0)", "x.gather(0, downward)", "np.take_along_axis(x, downward, 0)"),
    row("tg.mgather(x, rows)", "x.index_select(0, rows)", "x.take(rows, 0)"),
    row("tg.gather_row(maps, table)", "maps.index_select(0, table)", "maps.take(table, 0)"),
    row("tg.mgather(x, anywhere, 'elem')", "x.take(anywhere)"),
    row(
        "tg.gatherb(x, anywhere[:, : x.shape[1] // 8] // 8 * 32)",
        "x.reshape(-1, 8)[anywhere[:, : x.shape[1] // 8] // 8].reshape(x.shape)",
        name="gatherb",
    ),
    row(
        "tg.paged_gather(tg.reshape(x, [len(table), 16, -1]), table, rows)",
        "x.index_select(0, table[rows // 16] * 16 + rows % 16)",
        "x.take(table[rows // 16] * 16 + rows % 16, 0)",
        "paged_gather",
    ),
    row("tg.scatter(x, downward, y, 0)", "x.scatter(0, downward, y)", None),
    row("tg.mscatter(x, rows, out)", "out.index_copy_(0, rows, x)", "out[rows] = x"),
    row("tg.sort32(x)[0]", "x.unflatten(1, (-1, 32)).sort(descending=True).values.flatten(1)", None),
    row("tg.mrgsort(runs, i, 32)[0]", "runs.sort(descending=True).values", "np.sort(runs)[:, ::-1]"),
]

TILES = [
    blocked("load and store", "tg.store(X, at, out)", "out[...] = x"),
    blocked("atomic store", "tg.store(X, at, out, atomic='add')", "torch.add(out, x, out=out)"),
    tiles("tg.fillpad(X, 0.0)", "out[...] = x"),
    tiles("tg.fillpad_expand(X[:, :255], 0.0, [32, 256])", "out[...] = x\nout[:, 255::256] = 0"),
    tiles("tg.set_validshape(X, [16, 64])", "out[...] = x", tile="16, 64"),
    tiles("tg.move(X, tg.Mem.Vec)", "out[...] = x"),
    tiles("tg.part_add(X, Y)", "torch.add(x, y, out=out)"),
    tiles("tg.part_mul(X, Y)", "torch.multiply(x, y, out=out)"),
    tiles("tg.part_max(X, Y)", "torch.maximum(x, y, out=out)"),
    tiles("tg.part_min(X, Y)", "torch.minimum(x, y, out=out)"),
    tiles("tg.assemble(tg.create_tile([32, 256], tg.f32), X, [0, 0])", "out[...] = x"),
    blocked(
        "create_l1 and a product",
        """
        left = tg.assemble(tg.create_l1([32, 64], tg.f32), tg.load(x, [at[0], 0], [32, 64], pad=0.0), [0, 0])
        tg.store(tg.matmul(left, tg.load(w, [0, at[1]], [64, 256])), at, out)
        """,
        "torch.matmul(x[:, :64], w[:64], out=out)",
    ),
    blocked(
        "read and write",
        "for k in range(tg.min(width, x.shape[1] - at[1])):\n"
        "    tg.write(out, [down, at[1] + k], tg.read(x, [down, at[1] + k]))",
        "out[...] = x",
        tile="1, 1024",
    ),
    blocked(
        "an on-core array",
        """
        kept = tg.array.update_element(tg.array.create(4, tg.f32), down % 4, 2.0)
        tg.store(X * tg.array.get_element(kept, down % 4), at, out)
        """,
        "torch.multiply(x, 2.0, out=out)",
    ),
    blocked(
        "aiv_shard and aic_gather",
        """
        for _lane in tg.split_aiv():
            half = tg.aiv_shard(X) * 2.0
        tg.store(tg.aic_gather(half), at, out)
        """,
        "torch.multiply(x, 2.0, out=out)",
    ),
    blocked(
        "pipes",
        """
        tg.tpush_to_aiv(X, split=0)
        for _lane in tg.split_aiv():
            half = tg.tpop_from_aic()
            tg.tpush_to_aic(half * 2.0)
            tg.tfree_to_aic(half)
        whole = tg.tpop_from_aiv()
        tg.store(whole, at, out)
        tg.tfree_to_aiv(whole)
        """,
        "torch.multiply(x, 2.0, out=out)",
    ),
    blocked(
        "a peer buffer",
        """
        tg.store(X, [0, 0], tg.reserve_buffer("shared", [32, 256], tg.f32))
        tg.tpush_to_aiv(tg.full([1, 1], 0))
        for lane in tg.split_aiv():
            tg.tfree_to_aic(tg.tpop_from_aic())
            half = tg.load(tg.import_peer_buffer("shared"), [lane * 16, 0], [16, 256])
            tg.store(half, [at[0] + lane * 16, at[1]], out)
        """,
        "out[...] = x",
    ),
]

ROWS = [*VARIED, *CREATION, *ELEMENTWISE, *REDUCTIONS, *SHAPES, *PRODUCTS, *MICROSCALING, *INDEXED, *TILES]

_EAGER = Options(quick=True, awkward=False)
BORROWED: dict[str, Callable[[tuple[int, int]], Contest]] = {
    "sort": lambda shape: orderings.sorting(shape, "f32", "random", 1),
    "topk": lambda shape: orderings.selection(shape, "f32", 8, 1),
    "scan": orderings.linear_recurrence,
    "scatter": orderings.scattering,
    "scatter_update": orderings.updating,
    "matmul_mx": lambda shape: formats.product(_EAGER, min(shape[0], 256), shape[1], shape[1]),
}
"""Operators whose contests the other benchmarks have."""


def timed_operators() -> set[str]:
    return {name for row in ROWS for name in re.findall(r"\btg\.([\w.]+)\(", row.tegula)} | set(BORROWED)
