"""Turn a user's options into a `Spec`, within the limits on a new request."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from pydantic import ValidationError

from narrowcast.errors import LimitError, SpecError
from narrowcast.spec import Spec
from narrowcast.spec.faults import describe_faults

_MOST_RULES, _MOST_LISTED_RULES = 20_000, 2_000
"""A server takes fewer rules than a local job, since it lists each job with its options."""
_CHARACTERS_A_RULE, _VALUES_A_RULE = 250, 25


def check_size(options: object, most_rules: int = _MOST_LISTED_RULES) -> None:
    """Refuse a new request that is too large to validate, or to list with its job.

    `Spec` itself does not ask, since stored jobs and reports must keep opening.
    """
    most_characters, most_values = most_rules * _CHARACTERS_A_RULE, most_rules * _VALUES_A_RULE
    remedy = "select many ops at once with a pattern or an op_type, or give them a plan"
    rules = options.get("rules") if isinstance(options, Mapping) else None
    if isinstance(rules, list | tuple) and len(rules) > most_rules:
        raise LimitError(
            f"there are {len(rules):,} rules, over the limit of {most_rules:,}: {remedy}"
        )
    _nested_values(options, most_values)
    texts = (
        " ".join(map(str, value)) if isinstance(value, Mapping) else str(value)
        for value in _nested_values(rules, most_values)
        if not isinstance(value, list | tuple)
    )
    if any(total > most_characters for total in accumulate(map(len, texts))):
        raise LimitError(
            f"the rules are longer than the limit of {most_characters:,} characters: {remedy}"
        )


def _nested_values(options: object, most: int) -> list[object]:
    values = [options]
    for value in values:  # YAML's aliases can make a short file endless, so this counts as it goes
        if isinstance(value, Mapping | list | tuple):
            values += value.values() if isinstance(value, Mapping) else value
        if len(values) > most:
            raise LimitError(f"the options hold more values than the limit of {most:,}: give fewer")
    return values


def parse_spec(options: Mapping[str, Any]) -> Spec:
    """Validate options from a user, raising `SpecError` with the faults named."""
    check_size(options, _MOST_RULES)
    try:
        return Spec.model_validate(options)
    except ValidationError as error:
        raise SpecError(describe_faults(error)) from None
