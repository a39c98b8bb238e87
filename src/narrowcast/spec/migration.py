"""Bring what an earlier release stored to today's form, as it loads.

No other code has a branch for an old record. Each function takes a record as JSON has it, and
returns anything else unchanged, for validation to judge. A field that is only added needs nothing
here but its default. The database's tables have migrations of their own.
"""

from typing import Any

_RETIRED_OPTIONS = {"require_device"}
"""What these asked for is now the default."""


def migrate_spec(spec: Any) -> Any:
    if not isinstance(spec, dict):
        return spec
    return {name: value for name, value in spec.items() if name not in _RETIRED_OPTIONS}


def migrate_report(report: Any) -> Any:
    """A plan once left it to its report to say which rewrites came first."""
    match report:
        case {"plan": dict(plan), "rewrites": dict(applied)} if plan.get("rewrites") is None:
            return report | {"plan": plan | {"rewrites": list(map(str, applied))}}
    return report
