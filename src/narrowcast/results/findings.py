"""Define what a job's steps have found. A job that ends early reports with the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.report import Generation
from narrowcast.results.deliver import Delivery
from narrowcast.results.generation import describe_generation
from narrowcast.search.evaluator import Timing
from narrowcast.search.loop import Finalist, PlanSearch
from narrowcast.search.options import Listing
from narrowcast.targets.base import CPU_PROVIDER, Precision
from narrowcast.validate.baseline import Baseline
from narrowcast.validate.holdout import Evidence

_NO_EVIDENCE = Evidence("rejected")


@dataclass(frozen=True)
class Judgement:
    """Say what became of one model. Only an accepted plan has a winner and a delivery."""

    evidence: Evidence = _NO_EVIDENCE
    accepted: bool = False
    timing: Timing | None = None
    generation: Generation | None = None
    providers: Mapping[str, str] = field(default_factory=dict)
    refusals: Mapping[str, str] = field(default_factory=dict)
    """The device gave these reasons for the nodes that it left to the CPU."""
    departures: Mapping[str, Precision] = field(default_factory=dict)
    """The runtime gives these ops another precision than the plan does."""
    winner: Finalist | None = None
    delivery: Delivery | None = None

    @property
    def is_made(self) -> bool:
        return self.evidence is not _NO_EVIDENCE

    def with_runs(self, harness: Harness, original: ModelFiles, tuned: Runner) -> Self:
        """Add what the model writes, and where its nodes run on a GPU or an NPU."""
        generation = describe_generation(harness, original, tuned, self.timing)
        providers = tuned.placements() if harness.backend.gpu else {}
        return replace(self, generation=generation, providers=providers, refusals=tuned.refusals())


@dataclass(frozen=True)
class Findings:
    baseline: Baseline = field(default_factory=Baseline)
    listing: Listing = field(default_factory=Listing)
    search: PlanSearch | None = None
    judged: Judgement = field(default_factory=Judgement)
    """This is about the winner, or else about the last plan that was rejected."""
    obstacle: str | None = None
    """This says what ended the search early, if anything did."""
    plan_fault: str | None = None
    """This says why the plan that the job started from did not hold."""
    is_check: bool = False

    @property
    def has_model(self) -> bool:
        """Return whether the evidence is about a model that the user has or gets."""
        return self.judged.accepted or self.is_check

    @property
    def providers(self) -> Mapping[str, str]:
        return self.judged.providers if self.has_model else self.baseline.providers

    @property
    def ops_on_cpu(self) -> list[str]:
        return sorted(name for name, own in self.providers.items() if own == CPU_PROVIDER)
