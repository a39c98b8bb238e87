"""Reads the options of a job from flags, and from the files of a spec or a plan."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from narrowcast.errors import SpecError
from narrowcast.errors.wording import did_you_mean
from narrowcast.report import Report
from narrowcast.spec import Plan, Spec
from narrowcast.spec.faults import describe_faults
from narrowcast.spec.migration import migrate_report, migrate_spec
from narrowcast.spec.preprocessing import Preprocessing
from narrowcast.spec.requests import parse_spec


def build_spec(
    file: Path | None, flags: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Spec:
    """Flags that were given win over the file. `flags` may hold others, which are passed over."""
    given = {name: value for name, value in flags.items() if value not in (None, (), [])}
    options = dict(defaults or {}) | ({} if file is None else read_spec_file(file))
    options |= {name: given[name] for name in Spec.model_fields if name in given}
    if steps := {name: given[name] for name in Preprocessing.model_fields if name in given}:
        options["preprocessing"] = _part(options, "preprocessing", {}) | steps
    if further := [_parse_requirement(text) for text in given.get("also", ())]:
        options["metrics"] = _part(options, "metrics", []) + further
    return parse_spec(options)


def read_document(path: Path) -> Any:
    """YAML or JSON."""
    try:
        content = path.read_bytes()
        try:
            return json.loads(content)  # JSON may be indented with tabs, which YAML forbids
        except ValueError:
            return yaml.safe_load(content)
    except OSError as error:
        raise SpecError(f"cannot read {path} ({error.strerror}): check the path") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        fault = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise SpecError(f"{path} is not valid YAML or JSON: {fault}") from None


def read_spec_file(path: Path) -> dict[str, Any]:
    """A YAML or JSON mapping of `Spec`'s fields, spelled with underscores or as flags are."""
    options = read_document(path)
    if not isinstance(options, dict | None):
        raise SpecError(f"{path} must map options to values, such as `tolerance: 0.01`")
    options = {str(name).replace("-", "_"): value for name, value in (options or {}).items()}
    for name in migrate_spec(options):
        if name not in Spec.model_fields:
            raise SpecError(
                f'{path}: there is no option "{name}"{did_you_mean(name, Spec.model_fields)}'
            )
    return options


def read_plan_file(path: Path) -> tuple[Plan, dict[str, Any]]:
    """The plan and, from a report, the options of the job that found it."""
    content, options = migrate_report(read_document(path)), {}
    if isinstance(content, dict) and isinstance(content.get("spec"), dict) and "plan" in content:
        content, options = content["plan"], content["spec"]
        options.pop("rules", None)  # the plan has followed them, however many they were
    if not isinstance(content, dict):
        raise SpecError(f"{path} is not a plan: write one with `narrowcast tune --plan FILE`")
    for name in content.keys() - Plan.model_fields.keys():
        raise SpecError(
            f'{path}: a plan has no field "{name}", only {", ".join(Plan.model_fields)}'
        )
    try:
        return Plan.model_validate(content), options
    except ValidationError as error:
        raise SpecError(f"{path} is not a valid plan: {describe_faults(error)}") from None


def read_report(path: Path) -> Report | None:
    """Return None if the file is only a plan."""
    try:
        return Report.model_validate(read_document(path))
    except ValidationError:
        return None


def _part(options: Mapping[str, Any], name: str, empty: Any) -> Any:
    part = options.get(name) or empty
    if not isinstance(part, type(empty)):
        raise SpecError(f"{name}: it should be a {type(empty).__name__}, but it is {part!r:.60}")
    return part


def _parse_requirement(text: str) -> dict[str, str]:
    return dict(zip(("name", "tolerance", "output"), text.split(":", 2), strict=False))
