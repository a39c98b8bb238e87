"""The search, from a job to its outcome."""

import functools
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from narrowcast.measure.benchmark import choose_finalist
from narrowcast.measure.calibration import calibration_samples, observe
from narrowcast.measure.clock import Clock, OutOfTimeError
from narrowcast.measure.first_budget import first_budgets
from narrowcast.measure.latency import price_options
from narrowcast.measure.opsets import can_raise
from narrowcast.measure.probe_samples import FEW_PROBES, choose_probe_samples
from narrowcast.measure.scoring import Examiner
from narrowcast.measure.sensitivity import probe_errors
from narrowcast.measure.shapes import trace_scenes
from narrowcast.pipeline.job import Job, Outcome
from narrowcast.pipeline.prepare import Study, prepare_study
from narrowcast.recipes.context import Context
from narrowcast.results.reporting import Findings, conclude, review_baseline
from narrowcast.runtime.threads import CORES_PER_TASK
from narrowcast.search.loop import Verifier
from narrowcast.search.options import list_options, usable_recipes
from narrowcast.search.program import build_problem
from narrowcast.search.solver import Solver
from narrowcast.validate.holdout import cannot_confirm, confirm


def run_search(job: Job) -> Outcome:
    clock, findings = Clock(job.spec.timeout, job.on_progress), Findings()
    with ExitStack() as resources:
        study = prepare_study(job, clock)
        share_cores(study, resources)
        try:
            _find_plans(study, findings, resources)
        except OutOfTimeError:
            findings.obstacle = f"the timeout of {job.spec.timeout:g} s ended the search"
        clock.lift_deadline()
        verifier = findings.verifier
        if verifier is not None and (best := choose_finalist(study, verifier.passed())):
            clock.enter("confirm", "checking the held-out samples")
            findings.confirmation = confirm(study, verifier, best)
        return conclude(study, findings)


def _find_plans(study: Study, findings: Findings, resources: ExitStack) -> None:
    clock = study.clock
    clock.enter("observe", "running the original model")
    steering = [stratum.steering for stratum in study.strata]
    examiner = Examiner(study, steering, lambda d: clock.advance(0.4 * d, "running the original"))
    review_baseline(study, examiner, findings)
    if obstacle := cannot_confirm(study, examiner.fp32):
        findings.obstacle = obstacle
        return
    scenes, context = trace_scenes(study), make_context(study)
    observations, findings.reused_cache = observe(study, context, usable_recipes(study), scenes)
    context = replace(context, observations=resources.enter_context(observations))

    clock.enter("list", "listing each op's recipes")
    findings.menus = menus = list_options(study, context, scenes)

    clock.enter("price", "timing each kind of op")
    prices = price_options(study, context, menus, scenes)
    if not any(menu.choices for menu in menus):
        return

    clock.enter("probe", "estimating each recipe's error")
    budgets = first_budgets(study, examiner)
    errors = probe_errors(study, context, menus, scenes, budgets)
    findings.reused_cache |= errors.reused

    clock.enter("solve", "choosing a recipe for each op")
    solver = Solver(build_problem(study, context, menus, prices, errors))

    clock.enter("verify", "trying plans on the real model")
    calibrated = [index for samples in calibration_samples(study, scenes) for index in samples]
    samples = choose_probe_samples(study, scenes, FEW_PROBES)
    findings.verifier = Verifier(study, context, solver, examiner, budgets, calibrated, samples)
    findings.verifier.search()


def make_context(study: Study) -> Context:
    return Context(
        network=study.network,
        ops=study.ops,
        target=study.runtime.target,
        can_raise=functools.cache(functools.partial(can_raise, study)),
        full_range_int8=study.spec.full_range_int8,
        keep_fp32_weights=study.spec.keep_fp32_weights,
        emulated=study.runtime.emulated,
    )


def share_cores(study: Study, resources: ExitStack) -> None:
    """Each lane gets its part of the cores for NumPy. Overflow is a finding here, not a warning."""
    resources.enter_context(threadpool_limits(CORES_PER_TASK, user_api="blas"))
    resources.enter_context(np.errstate(all="ignore"))
