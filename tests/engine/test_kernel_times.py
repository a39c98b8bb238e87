import json

import pytest

from narrowcast.runtime.kernel_times import KernelTimes
from narrowcast.runtime.profile import KernelRun


def product(depth, outputs=1000):
    inputs, results = ((64, depth),), ((64, outputs),)
    return KernelRun("node", "MatMulIntegerToFloat", 0, inputs, results, f"{depth}x{outputs}")


def test_a_disturbed_timing_of_a_slightly_deeper_product_is_corrected():
    known = {}
    times = KernelTimes(known)
    times.record(product(800), 8.0)
    times.record(product(864), 12.0)
    for reader in (times, KernelTimes(json.loads(json.dumps(known)))):
        assert reader["800x1000"] == pytest.approx(8.0)
        assert reader["864x1000"] == pytest.approx(8.64)


def test_products_of_other_sizes_keep_their_own_best_time():
    times = KernelTimes({})
    times.record(product(800), 8.0)
    times.record(product(3200), 50.0)
    times.record(product(3200), 60.0)
    times.record(product(800, outputs=2000), 20.0)
    assert (times["3200x1000"], times["800x2000"]) == (50.0, 20.0)
