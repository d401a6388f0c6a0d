"""Random programs give what the NumPy model gives, on every target."""

import re
from unittest import mock

import numpy as np
import pytest
from fuzzing import model
from fuzzing.drawing import generate
from fuzzing.program import Program
from fuzzing.running import TARGETS, check, check_resized, check_spoiled, compare, spoiled

import tegula as tg

ON_THE_HOST = [name for name, (target, _) in TARGETS.items() if target != "cuda"]


def drawn(seed, *favoured):
    print(f"seed {seed}\n{(program := generate(seed, favoured))}")
    return program


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(48))
def test_on_the_host(seed):
    check(drawn(seed), ON_THE_HOST[seed % len(ON_THE_HOST)])


def test_a_reduction_of_a_padding_that_tiling_has_cut():
    check(drawn(900549), "eager-1")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(200, 212))
def test_what_the_passes_look_for_at_several_sizes(seed):
    check_resized(drawn(seed, "idioms"), f"eager-{(1, 2, 3)[seed % 3]}")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(32))
def test_on_a_gpu(gpu, seed):
    """`TEGULA_CUDA_ARCH`, which the fixture sets, chooses between sm_80 and the device's own architecture."""
    check(drawn(seed), "cuda")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(100, 112))
def test_wrong_arguments_end_as_in_the_interpreter(seed):
    check_spoiled(spoiled(drawn(seed), seed), "cpu")


def operators(seed):
    favoured = [("elementwise", "reductions", "products", "formats", "shapes")[seed % 5]]
    return set(re.findall(r"\btg\.((?:array\.)?\w+)", generate(seed, favoured).source))


def test_every_operator_is_drawn():
    missing = {*tg.catalog.__all__, *(f"array.{name}" for name in tg.array.__all__)}
    missing.remove("dump_to")  # which is for the caller, and which `check` uses
    assert [name for name in missing if not hasattr(model, name.partition(".")[0])] == []
    for seed in range(4000):
        with mock.patch.object(Program, "expected"):  # the model takes most of the time
            is_promising = not missing.isdisjoint(operators(seed))
        missing -= operators(seed) if is_promising else set()
        if not missing:
            return
    pytest.fail(f"no program has {sorted(missing)}: add them to a maker in fuzzing/drawing")


def test_the_bounds_leave_no_room_for_a_wrong_element():
    for seed in range(20):
        program = generate(seed)
        values = list(program.expected().values.values())
        given = [x.value.astype(model.NUMPY[x.dtype]) if isinstance(x, model.Array) else x for x in values]
        arguments = iter(given[len(program.results) :])
        arguments = [next(arguments) if x.mutable else x.values for x in program.tensors]
        for array in given:
            if isinstance(array, np.ndarray) and array.size:
                kept, array.flat[-1] = array.flat[-1], 2 * (array.flat[-1] < 1)
                with pytest.raises(AssertionError, match="wrong"):
                    compare(program, given[: len(program.results)], arguments)
                array.flat[-1] = kept
