from types import SimpleNamespace

import numpy as np
import pytest

from narrowcast.recipes.lowering import Choice
from narrowcast.search.attribution import MOST_PROBES, attribute

OP_TYPES = ("MatMul", "Add", "ReduceMean", "Mul", "Softmax")
CHOICES = [
    Choice(SimpleNamespace(node=SimpleNamespace(op_type=kind)), SimpleNamespace(name="fp16"), None)
    for kind in OP_TYPES * 200
]


def blame(harm, *, late=False):
    """The harm of each position that has any, and the number of probes."""
    positions, probes = {choice: n for n, choice in enumerate(CHOICES)}, []

    def probe(part):
        probes.append(part)
        return np.array([float(harm({positions[choice] for choice in part}))])

    found = attribute([CHOICES], probe, np.ones(1), lambda: late)
    assert found.keys() == positions.keys()
    return {positions[c]: float(own[0]) for c, own in found.items() if own[0]}, len(probes)


@pytest.mark.parametrize("size", [0.5, 30, np.inf])
def test_two_culprits_among_a_thousand_are_found(size):
    assert blame(lambda part: sum(size for _ in part & {17, 804}))[0] == {17: size, 804: size}


def test_a_fault_that_takes_two_ops_is_charged_to_one_of_them():
    assert blame(lambda part: np.inf if {3, 901} <= part else 0)[0].keys() in ({3}, {901})


def test_a_kernels_fault_is_charged_to_all_its_ops_and_no_others():
    means = set(range(2, 1000, 5))
    found, probes = blame(lambda part: np.inf if part & means else 0)
    assert found.keys() == means
    assert probes <= MOST_PROBES + 2


@pytest.mark.parametrize(("total", "late"), [(0.05, False), (5.0, True)])
def test_a_group_is_not_halved_if_it_hardly_matters_or_time_is_short(total, late):
    found, probes = blame(lambda part: total * (0 in part), late=late)
    assert (probes, sum(found.values())) == (1, pytest.approx(total))
