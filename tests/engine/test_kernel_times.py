import pytest

from narrowcast.backends.base import KernelRun
from narrowcast.measure.op_profiler import KernelTimes


def times_of(*products):
    times = KernelTimes()
    for depth, outputs, seconds in products:
        shapes = ((64, depth),), ((64, outputs),)
        times.record(KernelRun("", "MatMulIntegerToFloat", seconds, *shapes, f"{depth}x{outputs}"))
    return times


def test_a_disturbed_timing_of_a_slightly_deeper_product_is_corrected():
    times = times_of((800, 1000, 8.0), (864, 1000, 12.0))
    assert (times["800x1000"], times["864x1000"]) == pytest.approx((8.0, 8.64))


def test_products_of_other_sizes_keep_their_own_best_time():
    times = times_of((800, 1000, 8.0), (3200, 1000, 50.0), (3200, 1000, 60.0), (800, 2000, 20.0))
    assert (times["3200x1000"], times["800x2000"]) == (50.0, 20.0)
