"""Declare an option once. Its flag and its field in the dashboard follow from its schema."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

Schema = Mapping[str, Any]
SYNTAX, OTHERWISE, CHOICES = "x-syntax", "x-otherwise", "x-choices"
REPEATS, SEARCH_ONLY = "x-repeats", "x-search-only"
"""These keys add to an option's JSON Schema what the standard has no word for."""


class Choice(NamedTuple):
    """How the dashboard's form offers one of an option's values."""

    value: str
    title: str
    meaning: str = ""


def option(
    default: object,
    title: str,
    description: str,
    *,
    syntax: str | None = None,
    otherwise: str | None = None,
    choices: Iterable[Choice] = (),
    repeats: bool = False,
    search_only: bool = False,
    **constraints: Any,
) -> Any:
    """Return the field for an option.

    Args:
        title: The label in the dashboard's form.
        description: The flag's help, and the hint in the form.
        syntax: How the flag's value is written, if its type does not say enough.
        otherwise: What holds if the option is left out, where `default` does not say it.
        choices: Words for its values, if it has a few.
        repeats: The flag is given once for each value.
        search_only: A check has no use for the option.
        constraints: Pydantic's, such as `ge`.
    """
    extras: dict[str, Any] = {
        SYNTAX: syntax,
        OTHERWISE: otherwise,
        CHOICES: list(map(list, choices)),
        REPEATS: repeats,
        SEARCH_ONLY: search_only,
    }
    return Field(
        default,
        title=title,
        description=description,
        json_schema_extra={key: value for key, value in extras.items() if value},
        **constraints,
    )


def search_only(options: type[BaseModel]) -> Iterator[str]:
    """Yield the names of the options that a check has no use for."""
    for name, field in options.model_fields.items():
        if isinstance(field.json_schema_extra, dict) and SEARCH_ONLY in field.json_schema_extra:
            yield name
