"""Seeded random graphs give what eager mode gives, with fixed and with symbolic shapes."""

import random

import pytest
import torch
from torch.nn import functional as F
from torch_checks import agrees, assert_same, compiled


def written(x, axis, y):
    x = x.clone()
    x.select(axis, 0).copy_(y.amax())
    return x


MOVES = [
    lambda x, axis, y: x + y,
    lambda x, axis, y: torch.where(x > y, x * 0.5, y),
    lambda x, axis, y: x.tanh() * y,
    lambda x, axis, y: x.transpose(axis, -1),
    lambda x, axis, y: x.contiguous(),
    lambda x, axis, y: x.flatten(axis),
    lambda x, axis, y: x.unsqueeze(axis).repeat_interleave(2, axis) if x.ndim < 4 else x.select(axis, -1),
    lambda x, axis, y: x.narrow(axis, x.shape[axis] // 3, (x.shape[axis] + 1) // 2),
    lambda x, axis, y: x[..., ::2],
    lambda x, axis, y: x.flip(axis),
    lambda x, axis, y: torch.cat([x, y], axis),
    lambda x, axis, y: x - x.mean(axis, keepdim=True),
    lambda x, axis, y: x.amax(axis, keepdim=True).expand_as(x),
    lambda x, axis, y: x.softmax(axis),
    lambda x, axis, y: x.cumsum(axis) / x.shape[axis],
    lambda x, axis, y: x.sort(axis).values,
    lambda x, axis, y: (x @ y.mT).sin() if x.ndim > 1 else x[:, None] * y,
    lambda x, axis, y: x.index_select(axis, torch.arange(x.shape[axis]) // 2),
    lambda x, axis, y: F.pad(x, (1, 0)),
    lambda x, axis, y: x.atan2(y),  # which PyTorch runs
    lambda x, axis, y: x.clone().mul_(y),
    written,
]


def random_function(seed, length=12):
    generator = random.Random(seed)
    plan = [(generator.choice(MOVES), generator.randrange(3), generator.randrange(12)) for _ in range(length)]

    def function(*made):
        made = list(made)
        for move, back, axis in plan:
            x = made[-1 - back]
            made.append(move(x, axis % x.ndim, x.flip(-1) if axis % 2 else x.cos()))
        return made[-3:], made[len(made) // 2]

    return function


def inputs(a, b, c):
    return [each.double() for each in (torch.randn(a, b, c), torch.randn(c, a).T, torch.randn(b, 2 * c)[:, ::2])]


@pytest.mark.sampled(3)
@torch.no_grad()
@pytest.mark.parametrize("seed", range(10))
def test_random_graphs(seed):
    torch.manual_seed(seed)
    function, dynamic = random_function(seed), seed % 5 == 0
    fast, report = compiled(function, dynamic=dynamic, fullgraph=True)
    for sizes in [(5, 7, 19), (6, 11, 13)][: 1 + dynamic]:
        args = inputs(*sizes)
        assert_same(fast(*args), function(*args), strides=False)
    assert report.programs
    assert {left.operator for left in report.left if not left.reason.startswith("it is ")} <= {"aten.atan2.default"}, (
        str(report)
    )


LAYER_MOVES = [
    lambda x, y, w: F.linear(x, w, w[0]).tanh(),
    lambda x, y, w: (x @ w) * 0.2 + y,
    lambda x, y, w: F.layer_norm(x + y, [6], w[1], w[2]),
    lambda x, y, w: x * (y.square().mean(-1, keepdim=True) + 1).rsqrt(),
    lambda x, y, w: x * w[:4].sin() + y[:1, :1],
    lambda x, y, w: (x.transpose(0, 1) + w.amax()).transpose(0, 1) - y.mean(1, keepdim=True),
    lambda x, y, w: x.flatten(0, 1).softmax(0).view_as(x) + torch.arange(6) / 6,
    lambda x, y, w: F.scaled_dot_product_attention(x[None], y[None], x[None])[0],
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(5))
def test_random_layers(seed):
    """They become a loop, which carries some values and keeps others for the caller."""
    torch.manual_seed(seed)
    generator = random.Random(seed)
    plan = [(generator.choice(LAYER_MOVES[: 2 if n == 0 else None]), generator.randrange(3)) for n in range(5)]
    wanted = generator.sample(range(23), 3)

    def function(x, weights):
        made = [x, x * 2, x + 1]
        for weight in weights:
            for move, back in plan:
                made.append(move(made[-1], made[-1 - back], weight))
        return made[-1], [made[number] for number in wanted]

    weights = [torch.randn(6, 6, dtype=torch.float64) for _ in range(4)]
    (program,) = agrees(function, torch.randn(3, 4, 6, dtype=torch.float64), weights, strides=False).programs
    assert "for layer in" in program
