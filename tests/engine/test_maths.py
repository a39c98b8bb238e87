import itertools

import numpy as np
import pytest

from narrowcast.goals import GOALS
from narrowcast.recipes.maths.activations import copy_layout, spread_over_copies
from narrowcast.recipes.maths.inputs import summarise
from narrowcast.recipes.maths.ranges import Distribution, int8_levels
from narrowcast.recipes.maths.rotation import Rotation
from narrowcast.recipes.maths.rounding import Grid, expected_error, round_matrix
from narrowcast.search.solver import Cost, Demands, Option, Problem, Solver


def correlated_rows(rng, count, groups, channels):
    mixing = np.random.default_rng(1).standard_normal((groups, 4, channels))
    rows = np.einsum("rgl,glk->rgk", rng.standard_normal((count, groups, 4)), mixing)
    return (rows + 0.3 * rng.standard_normal(rows.shape) + 1).astype(np.float32)


@pytest.mark.parametrize("too_wide", [False, True])
@pytest.mark.parametrize(
    ("grid", "groups"), [(Grid(-64, 64), 1), (Grid(-8, 7, 32), 1), (Grid(-64, 64), 3)]
)
def test_compensated_rounding_wins_on_unseen_rows_by_what_it_predicts(
    grid, groups, too_wide, monkeypatch
):
    if too_wide:
        monkeypatch.setattr("narrowcast.recipes.maths.inputs.MOST_CORRELATED", groups * 96 * 64)
    rng = np.random.default_rng(0)
    rows, unseen = (correlated_rows(rng, 1000, groups, 96) for _ in range(2))
    matrix = rng.standard_normal((groups, 96, 40)).astype(np.float32)
    stats, feedback = summarise(rows, rows.min(0), rows.max(0))
    assert feedback.transfer.shape == (groups, 96, 64 if too_wide else 96)

    def error(rounded):
        steps = rounded.scales.repeat(grid.block or 96, axis=1)
        outputs = np.einsum("rgk,gkn->rgn", unseen, matrix - rounded.integers * steps)
        return np.square(outputs - rounded.shift).sum() / len(unseen)

    compensated = error(round_matrix(matrix, grid, stats=stats, feedback=feedback))
    assert compensated < error(round_matrix(matrix, grid)) / 3
    assert compensated == pytest.approx(expected_error(matrix, grid, stats.innovation), rel=0.4)


def test_scales_are_searched_for_the_inputs_that_matter():
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(64) % 2, 1, 0.01).astype(np.float32)
    rows = rng.standard_normal((500, 1, 64), np.float32) * sizes
    matrix = rng.standard_normal((1, 64, 200), np.float32) * np.where(sizes < 1, 1.5, 1)[:, None]
    stats, _ = summarise(rows.copy(), rows.min(0), rows.max(0))
    plain, searched = (
        np.square(rows[:, 0] @ (matrix - each.integers * each.scales)[0]).sum()
        for each in (round_matrix(matrix, Grid.of(4, 64), stats=given) for given in (None, stats))
    )
    assert searched < 0.85 * plain


def test_a_rotation_keeps_the_product_and_its_compensation():
    rng = np.random.default_rng(0)
    rows, unseen = (correlated_rows(rng, 1000, 1, 100) for _ in range(2))
    matrix, grid = rng.standard_normal((1, 100, 40), np.float32), Grid(-64, 64)
    stats, feedback = summarise(rows, rows.min(0), rows.max(0))
    rotation, factor = Rotation.of(stats, [matrix]), rng.uniform(0.5, 2, 100).astype(np.float32)
    x, weight = rotation.rows(unseen[:, 0], factor), rotation.weight(matrix, factor)
    np.testing.assert_allclose(x @ weight, unseen[:, 0] @ matrix, rtol=1e-3, atol=1e-2)
    plain, compensated = (
        np.square(x @ (weight - each.integers * each.scales)).sum()
        for each in (
            round_matrix(weight, grid),
            round_matrix(weight, grid, feedback=rotation.feedback(feedback, factor)),
        )
    )
    assert compensated < plain / 3


def test_a_covariance_from_too_few_rows_is_not_used():
    rows = np.random.default_rng(0).standard_normal((64, 1, 128)).astype(np.float32)
    assert summarise(rows, rows.min(0), rows.max(0))[1] is None


def test_copies_of_a_channel_round_finer_and_keep_its_weight():
    copies = np.array([1, 5, 1], np.float32)
    channels, offsets = copy_layout(copies)
    values = np.linspace(-3, 3, 1001)
    together = np.rint(values[:, None] + [0, *offsets]).mean(1)
    assert list(channels) == [1] * 4
    assert np.abs(together - values).max() <= 0.5 / 5 + 1e-6
    shared = spread_over_copies(np.array([[1, 2], [-318, 320], [3, 4]], np.int16), copies)
    assert shared[[1, 3, 4, 5, 6]].sum(0).tolist() == [-318, 320]
    assert np.abs(shared.astype(int)).max() == 64


def test_a_range_clips_a_rare_tail_but_not_a_bounded_tensor():
    rng = np.random.default_rng(0)
    tailed = np.abs(rng.standard_normal(2_000_000, np.float32))
    tailed[0] = 18
    bounded = rng.uniform(-1, 3, 100_000).astype(np.float32)
    clipped, whole = (
        int8_levels(Distribution.of(t, [0]), symmetric=False) for t in (tailed, bounded)
    )
    assert 3.5 < 255 * clipped.scale < 9
    assert (255 * whole.scale, whole.zero) == (pytest.approx(4, rel=0.02), 64)


@pytest.mark.parametrize("seed", range(5))
def test_the_solver_matches_brute_force_on_a_chain_with_borders(seed):
    rng, count = np.random.default_rng(seed), 7

    def option(index, form):
        error = np.array([rng.random() * (form == "low")])
        cost = Cost(error, rng.uniform(1, 2) / (2 if form == "low" else 1))
        return Option(None, cost, ((index, form),), ((index + 1, form),))

    options = {index: [option(index, "fp32"), option(index, "low")] for index in range(count)}
    forms = itertools.product(range(count + 1), ("fp32", "low"))
    needs = {form: Cost(np.zeros(1), 0.3 * (form != (0, "fp32"))) for form in forms}
    solver = Solver(Problem(options, needs, [(count, "fp32")], [], 1))
    plans = (solver.evaluate(dict(enumerate(p))) for p in itertools.product(*options.values()))
    best = min(plan.cost.seconds for plan in plans if plan.cost.errors[0] <= 1.5)
    solution = solver.solve(Demands(GOALS["latency"], np.array([1.5])))
    assert solution.cost.errors[0] <= 1.5
    assert solution.cost.seconds == pytest.approx(best, rel=0.01)
