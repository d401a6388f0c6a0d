"""Single kernels, and the cost of a call. Every contender gets the same tensors."""

import math
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks import floors, kernels, peers
from benchmarks.contest import Cases, Contest, Goal, Options, Probe, check, timed, without_mkldnn

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
TOLERANCES = {"f32": 2e-5, "bf16": 1e-2, "int8": 0}
UNCACHED = 1 << 29  # bytes of weights, more than any cache holds


def tensors(kind: str, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    made = []
    for shape in shapes:
        x = torch.from_numpy(floors.aligned(math.prod(shape) * DTYPES[kind].itemsize)).view(DTYPES[kind]).view(shape)
        made.append(x.random_(-128, 128) if kind == "int8" else x.normal_())
    return made


def torch_peers(options: Options, function: Callable, *args: object, per: int = 1) -> dict[str, Probe]:
    found = {"torch": timed(function, *args, per=per)}
    if not options.quick:
        torch.compiler.reset()
        compiled = torch.compile(function, dynamic=False)
        compiled(*args)
        found["torch.compile"] = timed(compiled, *args, per=per)
    return found


def verify(result: torch.Tensor, peer: Callable, kind: str, args: list[torch.Tensor]) -> None:
    check("Tegula", result, peer(*(x.double() for x in args)), TOLERANCES[kind])


def row_kernel(options: Options, name: str, kind: str, *shapes: tuple[int, ...]) -> Contest:
    """Its floor is only the time to move the bytes."""
    kernel, peer, args = getattr(kernels, name), getattr(peers, name), tensors(kind, *shapes)
    verify(kernel(*args), peer, kind, args)
    floor = floors.memory(args[0].nbytes, reads=shapes.count(shapes[0]), writes=1)
    return Contest(timed(kernel, *args), torch_peers(options, peer, *args), Goal(2), [floor])


def matmul(options: Options, kind: str, m: int, k: int, n: int, tiled: bool = False) -> Contest:
    args = tensors(kind, (m, k), (k, n))
    if tiled:
        (out,) = tensors(kind, (m, n))
        ours = partial(kernels.tiled_matmul, *args, out)
        ours()
    else:
        ours = partial(kernels.matmul, *args)
        out = ours()
    verify(out, peers.matmul, kind, args)
    others = torch_peers(options, peers.matmul, *args)
    if kind == "f32":
        others["NumPy"] = timed(np.matmul, *(x.numpy() for x in args))
    return Contest(timed(ours), others, Goal(1, and_floor=True), [floors.arithmetic(2 * m * k * n, kind)])


def linear(options: Options, m: int, k: int, n: int) -> Contest:
    """The time for one matrix of weights, of many that are used in turn, so that each comes from memory."""
    x, weight = tensors("bf16", (m, k), (n, k))
    verify(kernels.linear(x, weight), peers.linear, "bf16", [x, weight])
    count = math.ceil(UNCACHED / weight.nbytes)
    weights = [torch.from_numpy(floors.aligned(weight.nbytes)).view(x.dtype).view(n, k) for _ in range(count)]
    for copy in weights:
        copy.copy_(weight)

    def in_turn(function: Callable) -> list[torch.Tensor]:
        return [function(x, weight) for weight in weights]

    others = torch_peers(options, in_turn, peers.linear, per=count)
    others["torch without mkldnn"] = without_mkldnn()(timed(in_turn, peers.linear, per=count))
    stream = floors.memory(count * weight.nbytes)
    bounds = [lambda: stream() / count, floors.arithmetic(2 * m * k * n, "bf16")]
    goal = Goal(and_floor=True) if m == 1 else Goal(2.5)
    return Contest(timed(in_turn, kernels.linear, per=count), others, goal, bounds)


def attention(options: Options, kind: str, *shape: int) -> Contest:
    args = tensors(kind, shape, shape, shape)
    verify(kernels.attention(*args), peers.attention, kind, args)
    goal = Goal(4 if kind == "bf16" and floors.FEATURES.get("avx512bf16") else 2.5)
    floor = floors.arithmetic(2 * math.prod(shape) * shape[-2], kind)  # two products, each over half of the square
    return Contest(timed(kernels.attention, *args), torch_peers(options, peers.attention, *args), goal, [floor])


def call() -> Contest:
    a, b, out = tensors("f32", (16,), (16,), (16,))
    kernels.add(a, b, out)
    verify(out, torch.add, "f32", [a, b])

    def statement(text: str, add: Callable) -> Probe:
        timer, count = timeit.Timer(text, globals={"add": add, "a": a, "b": b, "out": out}), 5000
        return lambda: min(timer.repeat(20, count)) / count

    peer = statement("add(a, b, out=out)", torch.add)
    return Contest(statement("add(a, b, out)", kernels.add), {"torch.add": peer}, Goal(2))


def cases(options: Options) -> Cases:
    def sizes(usual: list[tuple[int, ...]], awkward: list[tuple[int, ...]]) -> list[tuple[str, tuple[int, ...]]]:
        return [("x".join(map(str, shape)), shape) for shape in usual + awkward * options.awkward]

    rows = partial(partial, row_kernel, options)
    for text, shape in sizes([(4096, 1024), (64, 1024), (65536, 12)], [(4001, 1003), (61, 1003), (50001, 13)]):
        yield f"softmax f32 {text}", rows("softmax", "f32", shape)
    for text, shape in sizes([(2048, 4096)], [(2001, 4099), (14001, 576)]):
        yield f"rms_norm bf16 {text}", rows("rms_norm", "bf16", shape, shape[1:])
        yield f"swiglu bf16 {text}", rows("swiglu", "bf16", shape, shape)
    for text, shape in sizes([(2048, 32, 128)], [(2001, 31, 80), (4001, 9, 64)]):
        angles = shape[0], 1, shape[2]
        yield f"rope bf16 {text}", rows("rope", "bf16", shape, angles, angles)
    for text, shape in sizes([(1024, 1024, 1024)], [(1000, 1027, 999), (512, 576, 1536)]):
        for kind in DTYPES:
            yield f"matmul {kind} {text}", partial(matmul, options, kind, *shape)
        yield f"tile-level matmul bf16 {text}", partial(matmul, options, "bf16", *shape, tiled=True)
    for text, shape in sizes([(1, 2048, 8192), (16, 2048, 8192)], [(1, 2051, 8001), (3, 2048, 8192), (24, 2000, 8001)]):
        yield f"linear bf16 {text}, weights from DRAM", partial(linear, options, *shape)
    for text, shape in sizes([(1, 8, 1024, 64)], [(1, 8, 1000, 80), (2, 3, 777, 128)]):
        for kind in "f32", "bf16":
            yield f"attention {kind} {text}, causal", partial(attention, options, kind, *shape)
    yield "call with three tensors, in place", call
