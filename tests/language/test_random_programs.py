"""Random programs give the same results in the NumPy model, in the interpreter and on the CPU."""

import pytest
from program_generator import generate
from random_programs import TARGETS, check, outcome, report, spoiled


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("where", TARGETS)
def test_random_program(where, seed):
    program = generate(seed)
    print(f"seed {seed}\n{report(program)}")
    check(program, where)


@pytest.mark.parametrize("seed", range(100, 120))
def test_wrong_arguments_end_alike_on_each_target(seed):
    program = spoiled(generate(seed), seed)
    print(f"seed {seed}\n{report(program)}")
    assert outcome(program, "cpu") is outcome(program, "interpret")
