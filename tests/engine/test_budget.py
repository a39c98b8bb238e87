import numpy as np
import pytest

from narrowcast.search.budget import Constraints, correct_budgets


def corrected(*trials, first=(1.0,), power=1.0):
    """Each trial is predicted drifts and risks. Every tolerance is 0.01."""
    constraints = Constraints(np.full(len(first), 0.01), np.full(len(first), power), len(first))
    arrays = [tuple(np.array(part, float, ndmin=1) for part in trial) for trial in trials]
    return list(correct_budgets(np.array(first), arrays, constraints))


def test_without_trials_the_first_guess_stands():
    assert corrected(first=(3.0, 4.0)) == [3.0, 4.0]


@pytest.mark.parametrize(
    ("risk", "power", "expected"), [(0.02, 1, 1.0), (0.005, 1, 4.0), (0.02, 0.5, 0.5)]
)
def test_the_budget_aims_just_below_where_the_risk_would_meet_the_tolerance(risk, power, expected):
    (budget,) = corrected((2.0, risk), power=power)
    assert 0.9 * expected < budget < expected


def test_a_pass_does_not_lead_back_to_what_has_failed():
    (budget,) = corrected((2.0, 0.011), (1.0, 0.001))
    assert 1 < budget < 2


def test_the_budget_goes_up_again_after_a_cut_that_was_too_deep():
    (budget,) = corrected((4.0, 0.014), (2.0, 0.004))
    assert budget == pytest.approx(3.1)


def test_a_risk_that_ran_away_does_not_hold_the_budget_at_the_last_pass():
    assert corrected((100.0, np.inf), (1.0, 0.0005))[0] == pytest.approx(10)


def test_each_constraint_is_corrected_by_its_own_risk():
    tight, slack = corrected(([1, 1], [0.02, 0.001]), first=(1.0, 1.0))
    assert tight < 0.5 < 5 < slack


@pytest.mark.parametrize("trial", [(0.0, 0.5), (0.0, 0.0), (2.0, 0.0)])
def test_a_trial_that_says_nothing_about_the_scale_changes_nothing(trial):
    assert corrected(trial, first=(7.0,)) == [7.0]


def test_an_unbounded_risk_leaves_a_budget():
    assert 0.01 < corrected((2.0, np.inf))[0] < 0.1
