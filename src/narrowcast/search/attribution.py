"""Attribute a group's drift to its choices, by bisecting only the groups where it matters."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.metrics.base import Array
from narrowcast.recipes.lowering import Choice

MOST_PROBES = 40
"""Each probe loads the whole model. This many isolate a few ops among thousands."""
_NEGLIGIBLE = 0.1
"""A group that takes less than this share of the budget is not worth halving."""
Harm = Callable[[Sequence[Choice]], Array]


@dataclass(frozen=True)
class _Group:
    choices: tuple[Choice, ...]
    harm: Array
    """This is what the choices add to the harm of `base`, which is applied together with them."""
    base: tuple[Choice, ...] = ()
    base_harm: Array | float = 0.0


def attribute(
    groups: Iterable[Sequence[Choice]],
    harm: Harm,
    budgets: Array,
    is_late: Callable[[], bool],
    most_probes: int = MOST_PROBES,
) -> dict[Choice, Array]:
    """Return each choice's harm. The members of a group that was not halved share its harm."""

    def urgency(group: _Group) -> tuple[float, int]:
        return float(np.max(group.harm / budgets)) if group.choices[1:] else 0, len(group.choices)

    found, probes = [_Group(tuple(group), harm(group)) for group in groups], 0
    while found and probes < most_probes and not is_late():
        found.sort(key=urgency)
        if urgency(found[-1])[0] < _NEGLIGIBLE:
            break
        whole = found.pop()
        first, second = _halves(whole.choices)
        with_first = harm(whole.base + first)
        found.append(replace(whole, choices=first, harm=with_first - whole.base_harm))
        if np.all(found[-1].harm <= budgets):
            # The first half stays applied, so a fault that takes ops of both halves is found too.
            found.append(
                _Group(second, whole.harm - found[-1].harm, whole.base + first, with_first)
            )
            probes += 1
        else:  # so much harm would hide that of the second half
            alone = harm(whole.base + second) - whole.base_harm
            found.append(replace(whole, choices=second, harm=alone))
            probes += 2
    return {c: np.maximum(g.harm, 0) / len(g.choices) for g in found for c in g.choices}


def _halves(choices: tuple[Choice, ...]) -> tuple[tuple[Choice, ...], tuple[Choice, ...]]:
    """Split choices in two, keeping ops of one kernel together, since they share its faults."""
    kernels = sorted({(choice.recipe.name, choice.op.node.op_type) for choice in choices})
    if len(kernels) == 1:
        return choices[: len(choices) // 2], choices[len(choices) // 2 :]
    middle = kernels[len(kernels) // 2]
    first = tuple(c for c in choices if (c.recipe.name, c.op.node.op_type) < middle)
    return first, tuple(c for c in choices if (c.recipe.name, c.op.node.op_type) >= middle)
