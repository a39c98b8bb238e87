"""Collect a job's findings. Each step adds to them, so a job that ends early can report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from narrowcast.report import Generation
from narrowcast.results.deliver import Delivery
from narrowcast.search.loop import Candidate, PlanSearch
from narrowcast.search.options import OpChoices
from narrowcast.targets.base import CPU_PROVIDER, Precision
from narrowcast.validate.holdout import Evidence


@dataclass
class Findings:
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    baselines: list[str] = field(default_factory=list)
    ops: Sequence[OpChoices] = ()
    search: PlanSearch | None = None
    obstacle: str | None = None
    """This says what ended the search early, if anything did."""
    winner: Candidate | None = None
    delivery: Delivery | None = None
    evidence: Evidence = field(default_factory=lambda: Evidence("rejected"))
    """This is the verdict on the winner, or else on the last plan that was rejected."""
    generation: Generation | None = None
    held_out_plans: int = 0
    held_out_jobs: int = 0
    providers: dict[str, str] = field(default_factory=dict)
    """On a real GPU, this says where each node ran."""
    departures: dict[str, Precision] = field(default_factory=dict)
    """The runtime gives these ops another precision than the plan does."""

    @property
    def ops_on_cpu(self) -> list[str]:
        return sorted(name for name in self.providers if self.providers[name] == CPU_PROVIDER)

    @property
    def coverage(self) -> float:
        if self.search is None or self.winner is None:
            return 0.0
        return self.search.solver.coverage(self.winner.solution.cost)
