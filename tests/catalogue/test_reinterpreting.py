"""`reinterpret_view` and the four-bit types. NumPy's `view` is the reference, and shifts are for nibbles."""

import ml_dtypes
import numpy as np
import pytest

import tegula as tg

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def random_bytes(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def signed(packed):
    return (nibbles(packed).astype(np.int32) ^ 8) - 8


def packed(values):
    codes = (values & 15).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def assert_same_bits(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert got.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("source", [np.uint8, ml_dtypes.bfloat16, np.float32, np.int64])
def test_views_between_all_widths(jit, source):
    dtypes = tg.i8, tg.f8e5m2, tg.f16, tg.u32, tg.f64

    def views(x):
        return [tg.reinterpret_view(x[1:], dtype) for dtype in dtypes]

    x = random_bytes(3, 152).view(source)
    for got, dtype in zip(jit(views)(x), dtypes):
        assert_same_bits(got, x[1:].view(dtype.numpy))


def test_views_start_anywhere_and_nest(jit):
    def views(x):
        words = tg.reinterpret_view(x[:, 3:35], tg.u32)
        halves = tg.reinterpret_view(words[:, 1:], tg.u16)
        return words, halves[::-1, 1::3], tg.transpose(halves), halves[1, 5], tg.reinterpret_view(x[0] & 1, tg.bool)

    x = random_bytes(3, 40)
    halves = x[:, 7:35].view(np.uint16)
    words, stepped, turned, element, flags = jit(views)(x)
    assert_same_bits(words, x[:, 3:35].view(np.uint32))
    assert_same_bits(stepped, halves[::-1, 1::3])
    assert_same_bits(turned, halves.T)
    assert element == halves[1, 5]
    assert_same_bits(flags, x[0] % 2 == 1)


def test_a_view_is_written_through_and_sees_later_writes(jit):
    def write(raw: tg.Mut[tg.Tensor], words: tg.Mut[tg.Tensor], x, start: int):
        floats, octets = tg.reinterpret_view(raw, tg.f32), tg.reinterpret_view(words, tg.u8)
        floats[0] = x
        floats[1, ::2] = 1.5
        octets[:, start : start + 9] = raw[:, :9]
        octets[0, 20::3] = 7
        tg.reinterpret_view(words, tg.f32)[1, -1] = -2.0
        raw[1, 4:8] = 0
        return floats[1] + 0

    raw, words, x = random_bytes(2, 80), random_bytes(2, 32).view(np.int32), np.arange(20, dtype=np.float32) / 3
    for start in 0, 3, 6:
        got = raw.copy(), words.copy()
        seen = jit(write)(*got, x, start)
        floats, octets = raw.copy().view(np.float32), words.copy().view(np.uint8)
        floats[0], floats[1, ::2] = x, 1.5
        octets[:, start : start + 9], octets[0, 20::3] = floats.view(np.uint8)[:, :9], 7
        octets.view(np.float32)[1, -1], floats[1, 1] = -2, 0
        assert_same_bits(got[0], floats.view(np.uint8))
        assert_same_bits(got[1], octets.view(np.int32))
        np.testing.assert_array_equal(seen, floats[1])


def test_ragged_tiles_are_reinterpreted(jit):
    def split(x, octets: tg.Mut[tg.Tensor], wide: tg.Mut[tg.Tensor], rounded: tg.Mut[tg.Tensor]):
        for i, j in tg.spmd(2, 3):
            tile = tg.load(x, [i * 3, j * 24], [3, 24])
            tg.store(tg.reinterpret_view(tile, tg.u8), [i * 3, j * 48], octets)
            tg.store(tg.reinterpret_view(tile, tg.i32), [i * 3, j * 12], wide)
            tg.store(tg.reinterpret_view(tile * 1.1, tg.u16), [i * 3, j * 24], rounded)

    x = np.random.default_rng(0).normal(size=(5, 38)).astype(np.float16)
    outs = np.zeros((5, 76), np.uint8), np.zeros((5, 19), np.int32), np.zeros((5, 38), np.uint16)
    jit(split)(x, *outs)
    for got, wanted in zip(outs, (x, x, (x * np.float32(1.1)).astype(np.float16))):
        assert_same_bits(got, wanted.view(got.dtype))


def test_four_bit_arrays_are_read(jit):
    def read(x, start: int):
        whole, floats = tg.reinterpret_view(x, tg.i4), tg.reinterpret_view(x, tg.f4e2m1)
        parts = whole, whole[:, start:], whole[:, 1::2], whole[::-1, ::-3], tg.transpose(whole), whole[:, start]
        grouped = tg.reshape(whole, [3, -1, 3])
        pairs = tg.cast(tg.reinterpret_view(x, tg.f4e2m1x2)[:, 1:], tg.bf16)
        return [tg.cast(part, tg.i32) for part in (*parts, grouped)], whole, floats[:, 3:], pairs, whole[2, start]

    x = random_bytes(3, 75)
    values = signed(x)
    for start in 4, 7:
        parts, whole, floats, pairs, element = jit(read)(x, start)
        wanted = values, values[:, start:], values[:, 1::2], values[::-1, ::-3], values.T, values[:, start]
        for got, part in zip(parts, (*wanted, values.reshape(3, -1, 3)), strict=True):
            assert_same_bits(got, part)
        assert_same_bits(whole, values.astype(ml_dtypes.int4))
        assert_same_bits(floats, E2M1[nibbles(x)][:, 3:].astype(ml_dtypes.float4_e2m1fn))
        assert_same_bits(pairs, E2M1[nibbles(x)][:, 2:].astype(ml_dtypes.bfloat16))
        assert element == values[2, start]


def test_four_bit_tiles_are_loaded_and_stored_at_any_offset(jit):
    def copy(x, out: tg.Mut[tg.Tensor], source: int, target: int):
        for i in tg.spmd(2):
            tile = tg.load(tg.reinterpret_view(x, tg.i4), [i * 2, source], [2, 37])
            tg.store(tile, [i * 2, target], tg.reinterpret_view(out, tg.i4))

    x, copy = random_bytes(3, 30), jit(copy)
    for source, target in (0, 0), (1, 0), (2, 5), (31, 3), (59, 1), (61, 1), (4, 33), (0, 49), (0, 51):
        out = ~random_bytes(3, 25)
        wanted, part = signed(out), signed(x)[:, source : source + 37][:, : max(50 - target, 0)]
        wanted[:, target : target + part.shape[1]] = part
        copy(x, out, source, target)
        assert_same_bits(out, packed(wanted))


def test_four_bit_tensors_are_written(jit):
    def write(out: tg.Mut[tg.Tensor], x):
        view = tg.reinterpret_view(out, tg.i4)
        view[0] = x
        view[1, ::-1] = x
        view[2, 1::3] = -3
        view[3, 1:] = view[3, :-1]
        view[:, 5] = 6
        return tg.reinterpret_view(tg.cast(x, tg.i4), tg.u8)

    out, x = random_bytes(4, 21), np.arange(-21, 21, dtype=np.int32)
    wanted = signed(out)
    wanted[0], wanted[1, ::-1], wanted[2, 1::3], wanted[3, 1:], wanted[:, 5] = x, x, -3, wanted[3, :-1].copy(), 6
    assert_same_bits(jit(write)(out, x), packed(x))
    assert_same_bits(out, packed(wanted))


def test_i4_arithmetic(jit):
    def compute(x, unpacked):
        a = tg.reinterpret_view(x, tg.i4)
        wrapped = tg.cast(a * a + 3, tg.i32)
        return wrapped, a < unpacked, a * 0.5, a + x[:, :1], tg.row_sum(a), tg.row_max(a), a @ tg.transpose(unpacked)

    x = random_bytes(5, 35)
    a, b = signed(x), signed(x)[::-1]
    results = jit(compute)(x, b.astype(ml_dtypes.int4))
    wanted = (a * a + 11) % 16 - 8, a < b, a / 2, a + x[:, :1], a.sum(1)[:, None], a.max(1)[:, None], a @ b.T
    for got, values in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got.astype(np.float64), values)


def test_a_reshaped_view_is_still_a_view(jit):
    def write(out: tg.Mut[tg.Tensor]):
        groups = tg.reshape(tg.reinterpret_view(out, tg.i4), [-1, 5])
        groups[1::2, 1:] = groups[::2, :4]
        return tg.cast(groups, tg.i32), tg.reshape(tg.reinterpret_view(out[:, :4], tg.u16), [-1])

    out = random_bytes(5, 6)
    wanted = signed(out).reshape(-1, 5)
    wanted[1::2, 1:] = wanted[::2, :4]
    groups, halves = jit(write)(out)
    assert_same_bits(groups, wanted)
    assert_same_bits(out, packed(wanted.reshape(5, 12)))
    assert_same_bits(halves, out[:, :4].view(np.uint16).ravel())


def test_four_bit_arrays_in_other_operators(jit):
    def use(x, rows, count: int):
        whole, pairs = tg.reinterpret_view(x, tg.i4), tg.reinterpret_view(x, tg.f4e2m1x2)
        carried = tg.load(whole, [0, 0], [4, 10])
        for _ in range(count):
            carried = carried + 5
        padded = tg.load(whole, [0, -1], [4, 12], pad=-2), tg.cast(tg.load(pairs, [0, 0], [4, 6], pad=0), tg.f32)
        return carried, whole[rows], tg.concat([whole, whole[:, 1:]]), tg.sort(whole)[0], tg.abs(whole), *padded

    x, rows = random_bytes(4, 5), np.array([3, 0, 3])
    a = signed(x)
    wanted = (a + 23) % 16 - 8, a[rows], np.hstack([a, a[:, 1:]]), np.sort(a), np.where(a == -8, a, np.abs(a))
    padded = np.pad(a, [(0, 0), (1, 1)], constant_values=-2), np.pad(E2M1[nibbles(x)], [(0, 0), (0, 2)])
    for got, values in zip(jit(use)(x, rows, 3), (*wanted, *padded), strict=True):
        np.testing.assert_array_equal(got.astype(np.float64), values)


def test_scatters_and_atomics_through_a_view(jit):
    def update(out: tg.Mut[tg.Tensor], rows, x):
        tg.scatter_update(tg.reinterpret_view(out, tg.f32), rows, x)
        return [tg.write(tg.reinterpret_view(out, tg.u32), [1, 0], n, atomic="add") for n in (2**32 - 1, 0)]

    out, x = np.zeros((3, 2), np.int32), np.array([[1, 2], [3, 4]], np.float32)
    assert jit(update)(out, np.array([2, 0]), x) == [0, 2**32 - 1]
    assert_same_bits(out, np.array([x[1].view(np.int32), [-1, 0], x[0].view(np.int32)], np.int32))


def test_torch_pairs_and_scales(jit):
    torch = pytest.importorskip("torch")

    def requantise(data, scales):
        return tg.quant_mx(tg.dequant_mx(data, scales), tg.f4e2m1x2)

    x, codes = torch.from_numpy(random_bytes(2, 32) | 7), torch.tensor([[3, 127], [140, 250]], dtype=torch.uint8)
    data, scales = jit(requantise)(x.view(torch.float4_e2m1fn_x2), codes.view(torch.float8_e8m0fnu))
    assert (data.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    assert torch.equal(data.view(torch.uint8), x)
    assert torch.equal(scales.view(torch.uint8), codes)


def test_empty_views(jit):
    def views(x):
        return tg.cast(tg.reinterpret_view(x, tg.i4), tg.f32), tg.reinterpret_view(x, tg.f32)

    assert [y.shape for y in jit(views)(random_bytes(3, 0))] == [(3, 0), (3, 0)]


def as_words(x):
    return tg.reinterpret_view(x, tg.u32)


def write_to_read_only(x):
    tg.reinterpret_view(x, tg.i4)[0] = 1


def add_pairs(x):
    return tg.reinterpret_view(x, tg.f4e2m1x2) + 1


def multiply_pairs(x):
    return tg.reinterpret_view(x, tg.f4e2m1x2) @ tg.reinterpret_view(x, tg.f4e2m1x2)


def add_atomically(x: tg.Mut[tg.Tensor]):
    tg.write(tg.reinterpret_view(x, tg.f32), [0], 1.0, atomic="add")


def odd_tile(x):
    return as_words(tg.load(x, [0, 0], [2, 6]))


@pytest.mark.parametrize(
    ("function", "x", "error", "text"),
    [
        (as_words, random_bytes(2, 6), tg.ShapeError, "6 elements of u8, and it takes 4"),
        (as_words, random_bytes(4, 8).T, tg.ShapeError, "not contiguous"),
        (as_words, random_bytes(), tg.ShapeError, "another width"),
        (odd_tile, random_bytes(2, 8), tg.ShapeError, "6 elements"),
        (write_to_read_only, random_bytes(4), tg.BorrowError, "Mut"),
        (add_atomically, random_bytes(4), tg.CompileError, "make the tensor f32"),
        (add_pairs, random_bytes(4), tg.DTypeError, "pair"),
        (multiply_pairs, random_bytes(4, 4), tg.DTypeError, "pair"),
    ],
)
def test_refusals(jit, function, x, error, text):
    with pytest.raises(error, match=text):
        jit(function)(x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(4))
def test_random_slices_of_nibbles_are_copied(jit, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 40, 3)

    def cut(count):
        step = int(rng.choice([1, 1, 2, 3, -1, -2]))
        start = int(rng.integers(0, 20)) + (step < 0) * 100
        return start, start + step * int(count), step

    cuts = [(cut(count), cut(count)) for count in counts]

    def copy(x, out: tg.Mut[tg.Tensor]):
        source, target = tg.reinterpret_view(x, tg.i4), tg.reinterpret_view(out, tg.i4)
        for (a, b, c), (d, e, f) in cuts:
            target[:, a:b:c] = source[:, d:e:f] + target[:, d:e:f]

    x, out = random_bytes(2, 70), ~random_bytes(2, 70)[::-1]
    wanted = signed(out)
    for written, read in cuts:
        wanted[:, slice(*written)] = signed(x)[:, slice(*read)] + wanted[:, slice(*read)]
    jit(copy)(x, out)
    assert_same_bits(out, packed(wanted))


def test_a_new_tensor_is_filled_in_pieces(jit):
    def fill(x):
        made = tg.create_tensor([4], tg.u8)
        view = tg.reinterpret_view(made, tg.i4)
        view[:3], view[3:] = x[:3], x[3:]
        return made

    x = np.arange(-4, 4)
    assert_same_bits(jit(fill)(x), packed(x))


def test_blocks_that_share_a_byte_race():
    def fill(out: tg.Mut[tg.Tensor], width: tg.Const[int]):
        for i in tg.spmd(2):
            tg.store(tg.full([width], 3, tg.i4), [i * width], tg.reinterpret_view(out, tg.i4))

    checked, out = tg.jit(fill).on("interpret"), np.zeros(4, np.uint8)
    checked(out, 4)
    assert (out == 0x33).all()
    with pytest.raises(tg.RaceError):
        checked(out, 3)


def test_other_operators_keep_their_names_for_the_targets():
    function = tg.jit(lambda x, packed: (tg.exp(x), tg.reinterpret_view(packed, tg.i4) + 1))
    assert "# exp" in function.compile(np.ones(4), np.ones(2, np.uint8), target="interpret").text("ir")
