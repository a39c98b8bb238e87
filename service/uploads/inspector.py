"""A short-lived process that opens one upload, so that the API process never does."""

import sys
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from narrowcast.errors import InputError, LimitError
from narrowcast.files.limits import Limits


class Question(BaseModel):
    kind: Literal["models", "datasets"]
    path: Path
    name: str
    limits: Limits
    answer_path: Path


class Answer(BaseModel):
    info: dict[str, Any] | None = None
    refusal: str = ""
    over_limit: bool = False


def _inspect(question: Question) -> BaseModel:
    # Each kind pays only for its own imports.
    if question.kind == "models":
        from narrowcast.graph.inspect import inspect_model

        return inspect_model(question.path, filename=question.name, limits=question.limits)
    from narrowcast.data.inspect import inspect_dataset

    return inspect_dataset(question.path, filename=question.name, limits=question.limits)


def main() -> None:
    question = Question.model_validate_json(sys.stdin.buffer.read())
    try:
        answer = Answer(info=_inspect(question).model_dump(mode="json"))
    except InputError as error:
        answer = Answer(refusal=str(error), over_limit=isinstance(error, LimitError))
    question.answer_path.write_text(answer.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main()
