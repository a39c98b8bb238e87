"""Makes a flag, with its help, of each option in `Spec`'s schema."""

from inspect import Parameter
from typing import Annotated, Any

from narrowcast.cli.options import option
from narrowcast.spec import Spec
from narrowcast.spec.options import OTHERWISE, REPEATS, SEARCH_ONLY, SYNTAX, Schema

_PLAIN_TYPES = {"boolean": (bool, None), "integer": (int, "N"), "number": (float, "X")}
"""Typer reads these, and shows them so. Any other value goes to `Spec` as text."""


def spec_flags(*, searches: bool) -> dict[str, Parameter]:
    """Return the flags by their options' names. An option that holds records needs a file."""
    schema = Spec.model_json_schema()
    options = schema["properties"] | schema["$defs"]["Preprocessing"]["properties"]
    return {
        name: _flag(name, each)
        for name, each in options.items()
        if not _holds_records(each) and (searches or SEARCH_ONLY not in each)
    }


def _forms(schema: Schema) -> list[Schema]:
    return [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]


def _holds_records(schema: Schema) -> bool:
    return any("$ref" in form.get("items", form) for form in _forms(schema))


def _flag(name: str, schema: Schema) -> Parameter:
    kind, syntax = _kind_and_syntax(schema)
    flag = option(schema.get(SYNTAX, syntax), _help(schema), f"--{name.replace('_', '-')}")
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)


def _kind_and_syntax(schema: Schema) -> tuple[Any, str | None]:
    match _forms(schema):
        case _ if REPEATS in schema:
            return list[str], "NAME"
        case [{"enum": choices}]:
            return str, "|".join(choices)
        case [{"type": "array", "items": {"enum": choices}}]:
            return str, "|".join(choices) + ",..."
        case [{"type": "array"}]:
            return str, "A,B,..."
        case [{"type": plain}] if plain in _PLAIN_TYPES:
            return _PLAIN_TYPES[plain]
    return str, "NAME"


def _help(schema: Schema) -> str:
    parts = [schema["description"]]
    if REPEATS in schema:
        parts.append("May be repeated.")
    default = schema.get(OTHERWISE, schema["default"])
    if default is not False and isinstance(default, str | int | float):
        parts.append(f"[default: {default}]")
    return " ".join(parts)
