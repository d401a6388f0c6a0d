"""The library on each target."""

import functools

import heapless
import pytest
import torch

import tegula.ops


class OnTarget:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        """On the CPU, each call also shows that a workspace is all the memory that it needs."""
        operator = getattr(tegula.ops, name).on(self.target)
        return functools.partial(heapless.call, operator) if self.target == "cpu" else operator


@pytest.fixture
def ops(target):
    return OnTarget(target)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
