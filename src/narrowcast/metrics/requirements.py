"""A requirement is what must hold: a metric, its tolerance and what it reads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from narrowcast.data.batch import Batch
from narrowcast.graph.signature import TEXT, MemberInfo, ModelInfo, ValueInfo
from narrowcast.metrics.base import Metric, Pair
from narrowcast.metrics.pairing import make_pair, with_real_steps
from narrowcast.metrics.parts import Part
from narrowcast.metrics.ranks import Auc
from narrowcast.metrics.selection import Selection, parse_selection
from narrowcast.spec import TOLERANCE
from narrowcast.tasks.base import IGNORED_LABEL


@dataclass(frozen=True)
class Requirement:
    metric: Metric
    tolerance: float
    absolute: bool
    output: str | None = None
    """As the user wrote it."""
    model: ModelInfo | None = field(default=None, compare=False, repr=False)
    binds: bool = True
    """If this is False, any loss is accepted, and the tolerance only sets the scale of drifts."""
    is_given: bool = True
    """This is False if the job has no tolerance, so that the default stands in."""
    skipped: frozenset[str] = frozenset()
    """These outputs are waived, or left to other requirements."""
    part: Part | None = None
    is_guard: bool = False
    """Narrowcast added it, for what the user's own requirements cannot see."""

    @property
    def key(self) -> tuple[object, ...]:
        """Return all that its scores depend on, besides the model and the samples."""
        part = self.part and (self.part.name(""), self.part.level_axis, self.part.offset.sum())
        return self.metric.name, self.output, self.absolute, sorted(self.skipped), part

    def guard(self, metric: Metric, **reads: Any) -> "Requirement":
        """Return a guard with this requirement's tolerance, unless that has a unit."""
        tolerance = TOLERANCE if self.absolute and self.metric.has_unit else self.tolerance
        own = {"tolerance": tolerance, "absolute": metric.always_absolute, **reads}
        return replace(self, metric=metric, is_guard=True, **own)

    def reads(self, member: MemberInfo) -> Sequence[str]:
        """Return the member's outputs that this reads, whole or in part."""
        names = [value.name for value in scored_outputs(member) if value.name not in self.skipped]
        if self.output is None:
            return self.metric.reads(names, None) if names else []
        named = parse_selection(self.output, output_names(self.model)).name
        return self.metric.reads(names, named) if named in output_names(member) else []

    def pairs(
        self, tuned: Mapping[str, Any], fp32: Mapping[str, Any], batch: Batch
    ) -> dict[str, Pair]:
        """Return a pair for each output or slice that is read, or raise `MismatchError`.

        In a set of models, a member without the named output gives nothing. A long stream
        gives a second pair for its late steps, where drift is not averaged away.
        """
        pairs = self._pairs(tuned, fp32, batch)
        if not (share := batch.late_share):
            return pairs

        def late(rows: Any) -> Any:
            return rows[math.floor(len(rows) * (1 - share)) :]

        labels: Any = None if batch.labels is None else late(batch.labels)
        if isinstance(self.metric, Auc) and len({*labels.flat} - {IGNORED_LABEL}) < 2:
            return pairs  # there is nothing to rank
        tuned, fp32 = ({name: late(rows) for name, rows in each.items()} for each in (tuned, fp32))
        ends = self._pairs(tuned, fp32, replace(batch, labels=labels))
        return pairs | {f"{name} (late steps)": pair for name, pair in ends.items()}

    def _pairs(
        self, tuned: Mapping[str, Any], fp32: Mapping[str, Any], batch: Batch
    ) -> dict[str, Pair]:
        declared: dict[str, ValueInfo] = {}
        names: Sequence[str] = self.metric.reads(list(fp32), None)
        if self.model is not None:
            member = self.model.member(batch.member)
            declared, names = {value.name: value for value in member.outputs}, self.reads(member)
            batch = with_real_steps(batch, fp32) if member.writes_text else batch
            # A probe's run has further outputs, which a metric could take for the model's.
            is_same, fp32 = tuned is fp32, {name: fp32[name] for name in names if name in fp32}
            tuned = fp32 if is_same else tuned
        if not names:
            return {}
        if (own := self.metric.own_pairs(tuned, fp32, batch, self.output)) is not None:
            return own
        selections = [Selection(name, name) for name in names]
        if self.output is not None:
            selections = [parse_selection(self.output, output_names(self.model) or fp32)]
        pairs = {
            each.text: make_pair(
                tuned[each.name], fp32[each.name], batch, each, declared.get(each.name)
            )
            for each in selections
            if each.name in fp32
        }
        if (part := self.part) is None:
            return pairs
        return {part.name(text): cut for text, pair in pairs.items() if (cut := part.of(pair))}


def scored_outputs(member: MemberInfo) -> list[ValueInfo]:
    """Return the outputs that a metric may read if none is named."""
    return [value for value in member.outputs if not (member.writes_text and value.name == TEXT)]


def output_names(model: ModelInfo | MemberInfo | None) -> list[str]:
    members = model.members if isinstance(model, ModelInfo) else [model] if model else []
    return list(dict.fromkeys(value.name for member in members for value in member.outputs))
