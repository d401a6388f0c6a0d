"""The core types, the calling convention, and what a bad argument does."""

import inspect
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from op_tools import blank, close, f16, ints, randn

import tegula as tg
from tegula import ops as library
from tegula import plugins
from tegula.ops import Config, DataType, Device, Handle, TensorView
from tegula.runtime.loader import runtime
from tegula.targets.interpret.execute import execute

SIGNATURES = """
    add: input other alpha out
    cat: tensors dim out
    copy: src non_blocking out
    fill: input value out
    gemm: a b c alpha beta trans_a trans_b y
    linear: input weight bias out
    add_rms_norm: input residual weight eps out residual_out
    fused_add_rms_norm: input residual weight epsilon
    softmax: input dim dtype out
    embedding: input weight padding_idx max_norm norm_type scale_grad_by_freq sparse out
    rotary_embedding: positions query key cos_sin_cache head_size is_neox rope_dim_offset inverse
    scaled_dot_product_attention: query key value attn_mask dropout_p is_causal scale enable_gqa out
    paged_attention_infinilm: q k_cache v_cache block_tables seq_lens alibi_slopes scale out
    reshape_and_cache: key value key_cache value_cache slot_mapping k_scale v_scale kv_cache_dtype
    reshape_and_cache_flash: key value slot_mapping k_scale v_scale kv_cache_dtype key_cache value_cache
    random_sample_infinilm: logits random_val topp topk temperature out
"""


def test_names_of_parameters():
    for name, parameters in (line.strip().split(": ") for line in SIGNATURES.strip().splitlines()):
        assert list(inspect.signature(getattr(library, name)).parameters) == parameters.split()
    assert pickle.loads(pickle.dumps(library.rms_norm)) is library.rms_norm


def test_types():
    assert DataType.kBool is not DataType.kUInt8 and DataType.kBool.size == 1
    assert len(set(library.AllTypes)) == 12 and DataType.kBool not in library.AllTypes
    assert [dtype.name for dtype in library.ReducedFloatTypes + library.FloatTypes] == ["f16", "bf16", "f32", "f64"]
    assert Device("cuda:1") == Device(Device.Type.kNvidia, 1) == Device(torch.device("cuda", 1)) != Device("cuda")
    for bad in "toaster", "cpu:x", "cuda:-1":
        with pytest.raises(ValueError, match="device"):
            Device(bad)


def test_views_own_nothing(ops):
    memory, out = np.arange(40, dtype=np.float32), np.zeros((4, 3), np.float32)
    backwards = TensorView(memory.ctypes.data + 4 * 39, [4, 3], DataType.kFloat32, Device(), [-10, -1])
    ops.add(backwards, backwards, TensorView(out.ctypes.data, (4, 3), Device(Device.Type.kCpu, 0)))
    assert (out == 2 * memory.reshape(4, 10)[::-1, :-4:-1]).all()
    x = randn(3, 4, dtype=f16).T
    alike = SimpleNamespace(data_ptr=x.data_ptr, shape=x.shape, stride=x.stride, dtype=x.dtype, device=x.device)
    ops.cast(alike, out)
    assert (out == x.numpy()).all()
    ops.relu(*[TensorView(0, [0, 3])] * 2)


@pytest.mark.parametrize(
    "args",
    [
        (0, [2]),
        (64, [-1]),
        (64, [2.5]),
        (64, [2], tg.f32, "cpu", [1, 1]),
        (64, [99], tg.f32, "cpu", [-1]),
        (64, [2], "x"),
    ],
)
def test_bad_views(args):
    with pytest.raises(tg.Error):
        TensorView(*args)


def test_views_and_streams_on_a_gpu(gpu):
    if gpu is None:
        pytest.skip("it makes memory and a stream on the fake driver")
    from fake_driver.tensors import resident

    x, out = resident(gpu, np.arange(6, dtype=np.float32)), resident(gpu, np.zeros(6, np.float32))
    views = [TensorView(array.ctypes.data, [6], tg.f32, "cuda") for array in (x, out)]
    library.square(*views, stream=(stream := gpu.new_stream()))
    assert not out.any()
    gpu.stream(stream).run()
    assert (out == x * x).all()
    with pytest.raises(tg.DeviceError, match="GPU 0"):
        library.square(views[0], np.zeros(6, np.float32))


def test_a_draw_does_not_wait_for_its_top_k(gpu):
    if gpu is None:
        pytest.skip("it makes memory and a stream on the fake driver")
    from fake_driver.tensors import resident

    arrays = (
        np.eye(2, 40, 7, np.float32) * 99,
        np.array([3, 9], np.int32),
        np.ones(2, np.float32),
        np.zeros(2, np.int32),
    )
    arrays = [resident(gpu, array) for array in arrays]
    *given, out = (TensorView(array.ctypes.data, array.shape, array.dtype, "cuda") for array in arrays)
    stream = gpu.new_stream()
    library.top_k_top_p_sampling_from_logits(*given, None, "joint", True, False, 0, 0, out, stream=stream)
    assert not arrays[-1].any()
    gpu.stream(stream).run()
    assert arrays[-1].tolist() == [7, 8]


@pytest.mark.parametrize("kind", list(Device.Type)[2:])
def test_a_device_without_a_back_end_names_the_hook(kind):
    view = TensorView(4096, [4], tg.f32, Device(kind))
    with pytest.raises(tg.DeviceError, match=r"plugin\.backend\("):
        library.relu(view, view)
    assert library.Relu.active_implementation_indices(kind.value) == []


def test_a_plugin_serves_its_device(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    plugin, x = plugins.Plugin("vendor"), np.array([-1, 2], np.float32)
    plugin.backend("metax")(lambda request: plugins.Lowered({}, lambda *call: execute(request.function, *call)))
    plugins.register(plugin)
    view = TensorView(x.ctypes.data, [2], tg.f32, "metax")
    library.relu(view, view)
    assert x.tolist() == [0, 2] and library.Gemm.active_implementation_indices("metax") == [0, 1]
    with pytest.raises(tg.DeviceError, match="only its plugin"):
        library.relu(view, x)


def test_classes_and_keywords():
    x, weight, expected = randn(3, 8), randn(8), blank(3, 8)
    library.rms_norm(x, weight, 1e-6, expected)
    built = library.RmsNorm(x, weight, out := blank(3, 8))
    assert out.isnan().all()
    for call in (
        lambda: built(x, weight, out, stream=0),
        lambda: library.RmsNorm(x, weight, out, implementation_index=np.int64(0))(x, weight, out, config=Config()),
        lambda: library.rms_norm(out=out, input=x, weight=weight),
        lambda: library.RmsNorm.clear_cache() or library.rms_norm(x, weight, out=out, eps=1e-6, config=Config()),
        lambda: library.rms_norm(x, weight, out, stream=0, implementation_index=0),
    ):
        out.zero_()
        call()
        close(out, expected)
    with pytest.raises(tg.ShapeError):
        library.RmsNorm(x, weight[1:], out)
    assert library.FlashAttnWithKvcache.active_implementation_indices("cuda") == [0, 1]
    assert library.TopKTopPSamplingFromLogits.active_implementation_indices("cpu") == [0]
    assert library.Log1p.active_implementation_indices("nvidia") == [0]
    assert library.Add.active_implementation_indices("toaster") == []


def test_the_default_implementation_follows_the_shape():
    def chosen(function, *shapes):
        args = [torch.empty(shape) for shape in shapes]
        default, *each = (
            function.compile(*args, target="interpret", implementation_index=index).text("ir") for index in (None, 0, 1)
        )
        steps = [(text.count("exp("), text.count("reduce")) for text in (default, *each)]
        assert steps[1] != steps[2]
        return steps[1:].index(steps[0])

    assert chosen(library.matmul, (32, 8192), (8192, 32), (32, 32)) == 1
    assert chosen(library.matmul, (256, 512), (512, 256), (256, 256)) == 0
    for length, expected in (1, 1), (3, 0):
        q, k = (1, 1, length, 8), (1, 1, 900, 8)
        assert chosen(library.scaled_dot_product_attention, q, k, k, q) == expected


def test_a_config_chooses_the_implementation():
    a, b, outs, config = randn(4, 1024), randn(1024, 4), blank(3, 4, 4), Config()
    config.set_implementation_index(1)
    library.matmul(a, b, outs[0], implementation_index=0)
    library.matmul(a, b, outs[1], implementation_index=1)
    library.matmul(a, b, outs[2], config=config)
    assert not torch.equal(outs[0], outs[1]) and torch.equal(outs[1], outs[2])  # the sums round differently


def test_a_handle_keeps_to_the_size_that_is_set():
    x, weight, handle = randn(300, 300), randn(300, 300), Handle()
    expected = x.double() @ weight.double().T
    size = library.linear.workspace_size(x, weight, None, x)
    assert size >= x.nbytes + library.linear.workspace_size(x, weight, None, x.clone())
    handle.set_workspace(torch.zeros(size, dtype=torch.uint8))
    with pytest.raises(tg.ArgumentError, match="cannot have"):
        handle.set_workspace_size_in_bytes(size + 1)
    handle.set_workspace_size_in_bytes(size - 1)
    handle.set_stream(0)
    assert pickle.loads(pickle.dumps(handle)).workspace_size_in_bytes == size - 1
    with pytest.raises(tg.ArgumentError, match=f"needs {size}"):
        library.linear(x, weight, None, x, handle=handle)
    handle.set_workspace(workspace := torch.zeros(size, dtype=torch.uint8))
    before = runtime().heap.allocated
    library.linear(x, weight, None, x, handle=handle)
    assert runtime().heap.allocated == before and workspace.any() and handle.workspace_size_in_bytes == size
    close(x, expected, 5)


def test_one_tensor_in_several_places():
    a, b = ints(1, 2), ints(10, 20)
    for left, right, out in (a, b, a), (a, b, b), (a, a, b), (a, a, a), (a, b, a.clone()), (a, b, a[:]), (b, b, a):
        expected = left + 2 * right
        library.add(left, right, 2, out)
        assert torch.equal(out, expected)
    with pytest.raises(tg.BorrowError):
        library.fused_add_rms_norm(x := randn(2, 4), x, None, 1e-6)


def test_draws_without_a_seed_differ_and_leave_pythons_generator_alone():
    logits, k, p, outs = torch.zeros(20, 50), ints(0).expand(20), torch.ones(20), blank(2, 20, dtype=torch.int32)
    state = random.getstate()
    for out in outs:
        library.top_k_top_p_sampling_from_logits(logits, k, p, None, "joint", True, False, None, None, out)
    assert not torch.equal(*outs) and random.getstate() == state


def bad_calls(out):
    """Each writes to a view of `out`, if to anything."""
    x, rows, heads, table = randn(4, 4), out[:16].view(4, 4), out[:16].view(2, 2, 4), ints(0, 1).view(2, 1)
    q, pages, caches = randn(2, 2, 4), randn(2, 2, 3, 4), out[16:112].view(2, 2, 3, 2, 4)
    yield tg.ArgumentError, "cannot take 2", "add", x, rows
    yield tg.DTypeError, "other must be a tensor", "add", x, 1.0, rows
    yield tg.ShapeError, r"out must have the shape \[4\]", "add", x[0], x[0], rows
    yield tg.DTypeError, "alpha must be whole", "add", x.int(), x.int(), 0.5, rows.view(torch.int32)
    yield tg.ShapeError, "does not broadcast with other", "mul", x, x[:2], rows
    yield tg.DTypeError, "alpha must be a number", "add", x, x, x, rows
    yield tg.DTypeError, "cannot hold a result of f32", "exp", x, rows.view(torch.int32)
    yield tg.DomainError, "does not fit i32", "fill", x, 1e10, rows.view(torch.int32)
    yield tg.ShapeError, "src of shape", "copy", x[:2], False, rows
    yield tg.ShapeError, "c of shape", "gemm", x, x, x[:2], 1.0, 1.0, False, False, rows
    yield tg.DTypeError, "dim must be int, not None", "softmax", x, None, None, rows
    yield tg.DTypeError, "normalized_shape must be", "layer_norm", x, [4.0], None, None, rows
    yield tg.ShapeError, "cannot choose 4 of 3", "route_experts", x[:, :3], False, rows, x.int()
    yield tg.BorrowError, "out", "mul", x, x, out[:4].expand(4, 4)
    yield tg.ArgumentError, "approximate", "gelu", rows, "fast", rows
    yield tg.ShapeError, "input must have", "silu_and_mul", x, rows
    yield tg.ShapeError, "weight must have", "fused_add_rms_norm", rows, out[16:32].view(4, 4), x[0, :1], 1e-6
    yield tg.DTypeError, "floats", "rms_norm", x.int(), x[0], rows
    yield tg.ShapeError, "axis 2", "softmax", x, 2, None, rows
    yield tg.ShapeError, "cannot multiply", "matmul", x, x[:3], rows
    yield tg.DTypeError, "one numeric dtype", "linear", x, x.half(), None, rows
    yield tg.ShapeError, "do not divide", "int8_linear", x, x.to(torch.int8), x[:, :3], None, rows
    yield tg.BoundsError, "index 4", "embedding", ints(0, 1, 2, 4), x, rows
    yield tg.BoundsError, "target", "cross_entropy", x, ints(0, 1, 2, 4), None, -100, "none", 0.0, out[:4]
    yield tg.BoundsError, "positions", "rotary_embedding", ints(0, 4), heads, None, x, 4, True
    yield tg.BoundsError, "slot_mapping", "reshape_and_cache_flash", q, q, ints(0, 6), None, None, "auto", *caches
    yield tg.ShapeError, "query heads", "scaled_dot_product_attention", randn(4, 1, 4), q, q, rows[:, None]
    yield tg.BoundsError, "cu_seqlens_k", "flash_attn_varlen_func", q, q, q, ints(0, 1, 2), ints(0, 1, 3), 1, 2, heads
    yield (
        tg.BoundsError,
        "names a page",
        "paged_attention_infinilm",
        q,
        pages,
        pages,
        table + 1,
        ints(1, 1),
        None,
        1.0,
        heads,
    )
    new = (
        q[:, None],
        q[:, None],
        None,
        None,
        ints(0, 3),
        None,
        None,
        None,
        None,
        None,
        False,
        (-1, -1),
        0.0,
        True,
        0,
        False,
    )
    yield tg.BoundsError, "leave room", "flash_attn_with_kvcache", q[:, None], *caches, *new, heads[:, None], None
    yield tg.BoundsError, "offsets", "grouped_matmul", x, randn(2, 4, 4), ints(3, 2), rows
    draw = ints(1, 1, 1, 1), x[0], None, "joint", True, True, 0, 0, out[:4].view(torch.int32)
    yield tg.DomainError, "NaN", "top_k_top_p_sampling_from_logits", x.log(), *draw


def test_a_bad_argument_raises_before_any_write(ops):
    out = torch.full([112], 7.0)
    for error, words, name, *args in bad_calls(out):
        with pytest.raises(error, match=words):
            getattr(ops, name)(*args)
        assert (out == 7).all(), name
    for options, words in ({"implementation_index": 8}, "no implementation 8"), ({"beta": 1}, "no parameter beta"):
        with pytest.raises(tg.ArgumentError, match=words):
            ops.relu(out, out, **options)


def test_an_error_points_at_the_call(target):
    with pytest.raises(tg.ShapeError) as caught:
        library.rms_norm.on(target)(randn(2, 4), randn(3), blank(2, 4))
    assert caught.value.location.file == __file__ and "library.rms_norm" in str(caught.value)


def test_nothing_is_written_on_the_device_either(gpu):
    """A failed check does not stop the host, so the kernels after it must hold back."""
    x, slots = tg.to_device(np.ones((300, 1, 4), np.float32)), tg.to_device(np.arange(1, 301))
    caches = [tg.to_device(np.zeros((100, 3, 1, 4), np.float32)) for _ in range(2)]
    with pytest.raises(tg.BoundsError, match="slot_mapping"):
        library.reshape_and_cache_flash(x, x, slots, None, None, "auto", *caches)
        tg.synchronize()
    assert not any(cache.numpy().any() for cache in caches)
