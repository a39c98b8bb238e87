"""Tune a model, in the steps of docs/method.md."""

from narrowcast.measure.clock import OutOfTimeError
from narrowcast.pipeline import stages
from narrowcast.pipeline.confirm import Finals
from narrowcast.pipeline.from_plan import check_plan
from narrowcast.pipeline.job import Job, Outcome
from narrowcast.pipeline.prepare import prepare
from narrowcast.results.findings import Findings
from narrowcast.runtime.watchdog import RunStoppedError, watch_runs
from narrowcast.search.loop import PlanSearch
from narrowcast.search.options import Listing, usable_recipes


def run_tune(job: Job) -> Outcome:
    """Search for the best plan. If the search ends early, the best plan so far is confirmed."""
    spec = job.spec
    with watch_runs(spec.timeout) as watchdog, prepare(job, spec.exact_plan) as prepared:
        prepared = stages.add_guards(prepared)
        finals = Finals(prepared, job.on_trial)
        earlier = check_plan(spec.from_plan, prepared, finals) if spec.from_plan else Findings()
        if earlier.judged.accepted:
            return finals.conclude(earlier)

        baseline, listing, search, judged = earlier.baseline, Listing(), None, earlier.judged
        try:
            scorer, baseline = stages.observe(prepared)
            stages.require_enough_samples(prepared, scorer, baseline)
            calibrated = stages.calibrate(prepared, usable_recipes(spec))
            listing = stages.list_recipes(calibrated, scorer)
            listing, latencies = stages.time_ops(calibrated, listing)
            trials = stages.set_up_trials(calibrated, scorer)
            aim = stages.take_aim(calibrated, listing, trials, start_was_rejected=judged.is_made)
            sensitivities, budgets = stages.measure_sensitivity(calibrated, listing, scorer)
            solver = stages.set_up_solver(listing, latencies, sensitivities, trials)
            search = PlanSearch(solver, aim, budgets, trials, job.on_trial)
            obstacle = stages.try_plans(search, trials)
        except stages.NoSearchError as error:
            obstacle = str(error) or None
        except OutOfTimeError:
            obstacle = f"the timeout of {spec.timeout:g} s ended the search"
        except RunStoppedError:
            if not listing.ops:  # nothing is lowered yet, so the original is at fault
                raise
            obstacle = "the timeout ended the search, in a run that did not end"

        prepared.harness.clock.lift_deadline()
        watchdog.allow_overtime()
        if search is not None:
            judged = finals.confirm_best(search, trials, baseline, judged)
        findings = Findings(baseline, listing, search, judged, obstacle, earlier.plan_fault)
        return finals.conclude(findings)
