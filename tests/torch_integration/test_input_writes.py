"""A compiled graph writes to its inputs as eager mode does, and in place where it can."""

import copy
import random
import re

import pytest
import torch
from torch import nn
from torch_checks import assert_same, compiled, computed_by_pytorch

import tegula as tg
from tegula.torch import custom_op


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 6, 4))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x, y):
        self.cache.index_copy_(1, self.count[None], x[:, None])
        self.count += 1
        before = x + y[:, ::2]
        x.mul_(2)
        y[0, 1:3] = x[1, :2]
        return before, self.cache.sum(1), x


def test_writes_to_inputs_and_buffers():
    ours, theirs = Stateful(), Stateful()
    fast, _ = compiled(ours, fullgraph=True)
    for overlaps in False, False, True:
        memory = [start := torch.randn(2, 12), start.clone()]
        args = [(each[:, 2:6] if overlaps else each[:, 8:].clone(), each[:, :8]) for each in memory]
        assert_same((got := fast(*args[0]), args[0], memory[0]), (theirs(*args[1]), args[1], memory[1]))
        assert got[2] is args[0][0]
        assert_same(ours.state_dict(), theirs.state_dict())


@custom_op
def bump(total: tg.Mut[tg.Tensor], x):
    total[0] += x


def test_a_write_to_a_part_copies_nothing_else():
    def function(cache, x, slots):
        cache[0, 1:3] = x
        cache.view(-1, 4)[slots] = x * 2
        cache[0].index_copy_(0, slots + 1, x * 3)
        bump(cache[0], x[0])
        return cache[0, :8] + 1, cache

    x, slots, caches = torch.randn(2, 4), torch.tensor([4, 6]), [torch.zeros(2, 8, 4) for _ in range(2)]
    fast, report = compiled(function, fullgraph=True)
    assert_same((fast(caches[0], x, slots), caches[0]), (function(caches[1], x, slots), caches[1]))
    assert computed_by_pytorch(report) == ["auto_functionalized_v2_dense"]
    assert re.findall(r"kernels.(?:put|store)\((?:tg.reshape\()?(\w)", report.programs[0]) == ["x"] * 3
    with torch.profiler.profile() as profile:
        fast(caches[0], x, slots)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(6, 4))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        self.cache.index_copy_(0, self.count[None], self.key(x))
        self.count += 1
        return (x @ self.cache.T).softmax(-1) @ self.cache + x


@pytest.mark.parametrize("shares", [False, True])
def test_layers_with_static_caches_stay_a_loop(target, monkeypatch, shares):
    monkeypatch.setenv("TEGULA_TARGET", target)
    model = nn.Sequential(*(Layer() for _ in range(4)))
    for layer in model if shares else ():
        layer.count = model[0].count
    ours = copy.deepcopy(model)

    def function(model, x):
        return model(x + model[1].cache[0]) + model[2].cache.sum(0)

    fast, report = compiled(function, fullgraph=True)
    for x in torch.randn(2 - shares, 1, 4):
        assert_same((fast(ours, x), ours.state_dict()), (function(model, x), model.state_dict()))
    assert len(report.programs) == 1 and not computed_by_pytorch(report)
    assert shares or ("for layer in range(4)" in report.programs[0] and "kept" not in report.programs[0])


def assign(x, key, y):
    x[key] = y


WRITES = [
    lambda x, y, i: assign(x, 1, y[2] * 2),
    lambda x, y, i: assign(x, (slice(1, None), 0), y[:-1, 3].clone()),
    lambda x, y, i: assign(x, i, y[:2] + 1),
    lambda x, y, i: assign(x, (slice(None), i), 0.5),
    lambda x, y, i: x[::2].add_(y[1::2].sin()),
    lambda x, y, i: x[2].index_add_(0, i, y[0, :2].clone()),
    lambda x, y, i: x.mul_(0.5),
    lambda x, y, i: x.copy_(y.T.clone()),
    lambda x, y, i: x.T[1].zero_(),
    lambda x, y, i: bump(x, y[3] + 1),
]
READS = [
    lambda x, y: x.clone(),
    lambda x, y: x.T,
    lambda x, y: x.flip(0) - y,
    lambda x, y: (x @ y).tanh(),
    lambda x, y: x.atan2(y),  # which PyTorch runs
    lambda x, y: torch.select_scatter(x, y[0], 0, 1),
    lambda x, y: torch.index_put(x, [torch.arange(2)], y[2:]),
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(6))
def test_random_writes(seed):
    generator = random.Random(seed)
    plan = [(generator.choice(generator.choice([WRITES, READS])), *generator.choices(range(60), k=2)) for _ in range(9)]
    plan = [(move, move in WRITES, a, b) for move, a, b in plan]

    def function(i, *inputs):
        made = list(inputs)
        for move, writes, a, b in plan:
            if writes:
                move(inputs[a % 3], made[b % len(made)], i)
            else:
                made.append(move(made[a % len(made)], made[b % len(made)]))
        return made[3:]

    memory, i = [start := torch.randn(4, 16).double(), start.clone()], torch.tensor([3, 1])
    args = [(each[:, :4].clone(), each[:, 4:8].clone().T, each[:, 8::2]) for each in memory]
    fast, _ = compiled(function, fullgraph=True, dynamic=seed % 6 == 5)
    assert_same((fast(i, *args[0]), args[0], memory[0]), (function(i, *args[1]), args[1], memory[1]), strides=False)
