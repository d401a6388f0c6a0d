"""`handle=` on every target: a workspace is really used, and one that will not do is refused before any write."""

import heapless
import numpy as np
import pytest
import torch

import tegula as tg
from tegula.runtime.loader import runtime


def mirrored(x, out: tg.Mut[tg.Tensor], extra=0):
    rows = x.shape[0]
    y = tg.create_tensor([rows + extra, x.shape[1]], x.dtype)
    for i in tg.spmd(rows):
        y[i] = x[i] * 3
    for i in tg.spmd(rows):
        out[i] = y[rows - 1 - i]


@pytest.fixture
def place(target):
    return tg.to_device if target == "cuda" else np.array


@pytest.fixture
def compiled(target):
    if target == "interpret":
        pytest.skip("the interpreter needs no workspace")
    return tg.jit(mirrored).on(target)


X = np.arange(70 * 33, dtype=np.float32).reshape(70, 33)


def test_any_call_takes_a_handle(jit, place):
    function, x, out = jit(mirrored), place(X), place(0 * X)
    size = function.workspace_size(x, out=out)
    assert not np.asarray(out).any()
    for handle in None, tg.Handle(), tg.Handle(stream=0, workspace=place(np.zeros(size, np.uint8))):
        for call in function, function.compile(x, out), function.bind(extra=0):
            call(x, out := place(0 * X), handle=handle)
            np.testing.assert_array_equal(out, 3 * X[::-1])
    for _ in range(2):
        with pytest.raises(tg.ArgumentError, match=r"must be a tg\.Handle"):
            function(x, out, handle=0)


def test_a_parameter_named_handle_is_the_functions_own(jit):
    function = jit(lambda x, handle: x + handle)
    assert function(X, handle=2)[0, 0] == function(X, handle=2)[0, 0] == 2
    assert function.workspace_size(X, handle=2) == function.workspace_size(X, 2)


def test_scratch_tensors_lie_in_the_workspace(compiled, place):
    x, out = place(X), place(0 * X)
    size = compiled.workspace_size(x, out)
    assert X.nbytes <= size <= compiled.workspace_size(x, out, 1000) - 990 * X[0].nbytes
    compiled(x, out, handle=tg.Handle(workspace=(workspace := place(np.zeros(size, np.uint8)))))
    assert (3 * X).tobytes() in np.asarray(workspace).tobytes()


def test_a_workspace_of_any_alignment_is_enough_and_the_heap_is_not_touched():
    function, x = tg.jit(mirrored).on("cpu"), np.tile(X, (100, 1))
    size, out = function.workspace_size(x, x.copy(), 10**6), np.zeros_like(x)
    function(X, X.copy())
    for offset in 1, 64, 255:
        memory, before = np.zeros(size + 512, np.uint8), runtime().heap.allocated
        function(x, out, 10**6, handle=tg.Handle(workspace=memory[offset : offset + size]))
        assert runtime().heap.allocated - before < 10**7
        assert not memory[:offset].any() and not memory[offset + size :].any() and (out == 3 * x[::-1]).all()


def test_each_thread_has_its_tiles_in_the_workspace():
    @tg.jit
    def attend(q, k, out: tg.Mut[tg.Tensor]):
        weights = tg.exp((scores := q @ k.T) - tg.row_max(scores))
        out[...] = weights / tg.row_sum(weights) @ k

    q, k = (np.random.default_rng(0).random((rows, 50), np.float32) for rows in (700, 333))
    weights = np.exp((scores := q.astype(np.float64) @ k.T) - scores.max(1, keepdims=True))
    for _ in range(5):  # the other threads wake
        heapless.call(attend, q, k, out := np.zeros_like(q))
        np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ k, rtol=1e-4)


def test_a_kernel_that_needs_no_memory_asks_for_none():
    @tg.jit
    def double(x, out: tg.Mut[tg.Tensor]):
        out[...] = x * 2

    assert double.workspace_size(X, X.copy()) == 0


@pytest.mark.parametrize("source", [np.s_[:-1], np.s_[2:], np.s_[:1:-1], np.s_[2:, ::-1]], ids=str)
def test_the_copy_of_an_overlapping_argument_lies_in_the_workspace(source):
    @tg.jit
    def moved(x, out: tg.Mut[tg.Tensor]):
        out[...] = x[: len(out)] + 1

    heapless.call(moved, (memory := X.copy())[source], memory[1:-1])
    np.testing.assert_array_equal(memory[1:-1], X[source][: len(X) - 2] + 1)
    handle = tg.Handle(workspace=np.zeros(moved.workspace_size(memory[source], memory[1:-1]), np.uint8))
    moved((memory := X.copy())[source], memory[1:-1], handle=handle)
    assert X[5].tobytes() in handle.workspace.tobytes()


def test_copies_on_a_gpu_lie_in_the_workspace(gpu):
    function, on_device = tg.jit(mirrored).on("cuda"), tg.to_device(X)
    for x, out in (on_device, on_device), (X, X.copy()):
        workspace = tg.to_device(np.zeros(function.workspace_size(x, out), np.uint8))
        function(x, out, handle=tg.Handle(workspace=workspace))
        np.testing.assert_array_equal(out, 3 * X[::-1])
        assert X.tobytes() in np.asarray(workspace).tobytes()


def test_a_size_that_only_the_data_tells_comes_from_the_pool(jit, place):
    @jit
    def function(counts):
        scratch = tg.create_tensor([counts[0] + 1], tg.i32)
        for i in tg.spmd(counts[0] + 1):
            scratch[i] = i
        return tg.sum(scratch, 0, keepdims=True)

    counts = place(np.array([100], np.int32))
    assert (size := function.workspace_size(counts)) < 1 << 30
    assert np.asarray(function(counts, handle=tg.Handle(workspace=place(np.zeros(size, np.uint8)))))[0] == 5050


def test_a_workspace_that_will_not_do_is_refused_before_any_write(compiled, place, target):
    x, out = place(X), place(0 * X)
    size = compiled.workspace_size(x, out)
    with pytest.raises(tg.ArgumentError, match=f"has {size - 1} bytes, but this call needs {size}") as caught:
        compiled(x, out, handle=tg.Handle(workspace=place(np.zeros(size - 1, np.uint8))))
    assert caught.value.location.file == __file__
    wide = place(np.zeros((size // 4 + 1, 33), np.float32)[: max(size // 132 + 1, 70)])
    with pytest.raises(tg.BorrowError, match="workspace overlaps x"):
        tg.jit(lambda x, rows: tg.sum(x[:rows], 0)).on(target)(wide, 2, handle=tg.Handle(workspace=wide))
    if target == "cuda":
        with pytest.raises(tg.DeviceError, match="workspace is on the host"):
            compiled(x, out, handle=tg.Handle(workspace=np.zeros(size, np.uint8)))
        with pytest.raises(tg.DeviceError, match="workspace is on GPU 0, but the call runs on the host"):
            compiled.on("cpu")(X, X.copy(), handle=tg.Handle(workspace=place(np.zeros(size, np.uint8))))
    assert not np.asarray(out).any()


def test_what_is_not_a_stream_or_a_workspace():
    for options, error in [
        ({"stream": "default"}, tg.ArgumentError),
        ({"stream": -1}, tg.ArgumentError),
        ({"stream": 7}, tg.ArgumentError),
        ({"workspace": 1024}, tg.ArgumentError),
        ({"workspace": np.zeros(8)[::2]}, tg.BorrowError),
        ({"workspace": np.frombuffer(bytes(8), np.uint8)}, tg.BorrowError),
    ]:
        with pytest.raises(error):
            tg.Handle(**options)
    assert tg.Handle(workspace=(workspace := torch.zeros(8))).workspace is workspace
    assert not workspace.untyped_storage().resizable()
