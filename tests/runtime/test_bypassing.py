"""The choice of whether stores bypass the caches, on made-up times."""

import numpy as np
import pytest

from tegula.runtime.native.bypassing import Record, learn
from tegula.targets.cpu.abi import TRIAL_WORDS


def simulated(runs):
    """The ways that are chosen, and the times that they take. A run is the time when cached, and when bypassing.

    After bypassing, the caches take a few runs to fill. Each time has some noise.
    """
    words, random, cold, results = np.zeros(TRIAL_WORDS, np.int64), np.random.default_rng(0), 0, []
    record = Record(words.ctypes.data)
    assert words.nbytes == Record.SIZE
    for cached, bypassed in runs:
        way = record.bypasses
        time = (bypassed if way else max(cached, cold)) * random.uniform(1, 1.1)
        cold = 2 * bypassed if way else cold * 0.75
        results.append((way, time))
        learn(record, int(time * 1000))
    return np.array(results).T


@pytest.mark.parametrize("times", [(200, 400), (350, 400), (950, 600), (4000, 1000)])
def test_it_comes_close_to_the_better_way(times):
    assert simulated([times] * 3000)[1].mean() < 1.05 * 1.06 * min(times)


def test_a_tie_goes_to_the_caches():
    assert simulated([(500, 500)] * 3000)[0].mean() < 0.1


def test_it_follows_a_change():
    ways = simulated([(950, 600)] * 500 + [(200, 400)] * 500 + [(950, 600)] * 500)[0]
    assert ways[20:500].mean() > 0.9 and ways[750:1000].mean() < 0.1 and ways[1020:].mean() > 0.9


def test_a_few_slow_runs_change_nothing():
    assert not simulated([(200, 400)] * 50 + ([(9000, 9000)] * 3 + [(200, 400)] * 7) * 10)[0][50:].any()
