"""Collect a job's findings. Each step adds to them, so a job that ends early can report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.report import Generation, Requires
from narrowcast.results.deliver import Delivery
from narrowcast.results.generation import describe_generation
from narrowcast.search.evaluator import Timing
from narrowcast.search.loop import Finalist, PlanSearch
from narrowcast.search.options import OpChoices
from narrowcast.search.solver import Solver
from narrowcast.targets.base import CPU_PROVIDER, Precision
from narrowcast.validate.baseline import Baseline
from narrowcast.validate.holdout import Evidence


@dataclass
class Findings:
    notes: list[str]
    is_check: bool = False
    accepted: bool = False
    warnings: list[str] = field(default_factory=list)
    baseline: Baseline = field(default_factory=Baseline)
    ops: Sequence[OpChoices] = ()
    solver: Solver | None = None
    search: PlanSearch | None = None
    plan_fault: str | None = None
    """This says why the plan that the job started from did not hold."""
    obstacle: str | None = None
    """This says what ended the search early, if anything did."""
    winner: Finalist | None = None
    timing: Timing | None = None
    delivery: Delivery | None = None
    evidence: Evidence = field(default_factory=lambda: Evidence("rejected"))
    """This is the verdict on the winner, or else on the last plan that was rejected."""
    requires: Requires | None = None
    generation: Generation | None = None
    held_out_plans: int = 0
    held_out_jobs: int = 0
    providers: dict[str, str] = field(default_factory=dict)
    """On a real GPU, this says where each node ran."""
    departures: dict[str, Precision] = field(default_factory=dict)
    """The runtime gives these ops another precision than the plan does."""

    def record_runs(
        self, harness: Harness, original: ModelFiles, tuned: Runner, timing: Timing | None
    ) -> None:
        """Record how fast the judged model runs, where it does, and what it writes."""
        self.generation = describe_generation(harness, original, tuned, timing)
        self.timing, self.providers = timing, tuned.placements() if harness.backend.gpu else {}

    @property
    def has_model(self) -> bool:
        """Return whether the evidence is about a model that the user has or gets."""
        return self.accepted or self.is_check

    @property
    def ops_on_cpu(self) -> list[str]:
        return sorted(name for name in self.providers if self.providers[name] == CPU_PROVIDER)

    @property
    def coverage(self) -> float:
        if self.solver is None or self.winner is None:
            return 0.0
        return self.solver.coverage(self.winner.solution.cost)
