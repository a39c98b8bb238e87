"""A short-lived process that opens one upload, so that the API process never does."""

import errno
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from narrowcast.errors import InputError, LimitError, ResourceError
from narrowcast.errors.exhaustion import explain_exhaustion
from narrowcast.files.limits import Limits
from narrowcast.service.subprocesses import (
    child_environment,
    describe_exit,
    module_command,
    resident_bytes,
)

_WATCH_SECONDS = 0.02
_MEMORY_PER_BYTE = 4
"""A model is read whole, so a large upload may take this much memory beyond the cap."""

logger = logging.getLogger(__name__)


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


def ask_inspector(question: Question, seconds: float, memory_bytes: int) -> Answer:
    """Run the inspector, and kill it when it passes its time or its memory."""
    asked = question.answer_path.with_name("question.json")
    asked.write_text(question.model_dump_json(), encoding="utf-8")
    with subprocess.Popen(
        [*module_command("narrowcast.service.uploads.inspector"), str(asked)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=child_environment() | {"TMPDIR": str(question.answer_path.parent)},
    ) as process:
        try:
            output = _watch(process, question, seconds, memory_bytes)
        finally:
            process.kill()
    if (code := process.returncode) == 0:
        return Answer.model_validate_json(question.answer_path.read_bytes())
    logger.error("the reader of %s failed: %s", question.name, output[-4000:])
    if code == errno.ENOSPC:
        raise OSError(code, os.strerror(code))
    if code in (errno.ENOMEM, -signal.SIGKILL):  # the kernel kills for want of memory
        raise LimitError(
            f"the server ran out of memory while reading {question.name}: "
            "send a smaller file, or give the server more"
        )
    raise InputError(
        f"{question.name} made its reader crash with {describe_exit(code)}: "
        "the file is probably damaged, so export it again"
    )


def _watch(
    process: subprocess.Popen[bytes], question: Question, seconds: float, memory_bytes: int
) -> str:
    """Return what the process has printed by its end."""
    deadline = time.monotonic() + seconds
    most_bytes = memory_bytes + _MEMORY_PER_BYTE * question.path.stat().st_size
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=_WATCH_SECONDS)[0].decode(errors="replace")
        if time.monotonic() > deadline:
            raise LimitError(
                f"reading {question.name} took over {seconds:g} seconds: send a smaller file, "
                "or raise NARROWCAST_MAX_INSPECTION_SECONDS"
            )
        if resident_bytes(process.pid) > most_bytes:
            raise LimitError(
                f"reading {question.name} took over {most_bytes:,} bytes of memory: send a smaller "
                "file, or raise NARROWCAST_MAX_INSPECTION_MEMORY_BYTES"
            )


def _inspect(question: Question) -> BaseModel:
    # Each kind pays only for its own imports.
    if question.kind == "models":
        from narrowcast.graph.inspect import inspect_model

        return inspect_model(question.path, filename=question.name, limits=question.limits)
    from narrowcast.data.inspect import inspect_dataset

    return inspect_dataset(question.path, filename=question.name, limits=question.limits)


def answer(question: Question) -> Answer:
    try:
        with explain_exhaustion():  # before a refusal can blame the file
            return Answer(info=_inspect(question).model_dump(mode="json"))
    except InputError as error:
        return Answer(refusal=str(error), over_limit=isinstance(error, LimitError))


def main() -> None:
    question = Question.model_validate_json(Path(sys.argv[1]).read_bytes())
    try:
        with explain_exhaustion():
            question.answer_path.write_text(answer(question).model_dump_json(), encoding="utf-8")
    except ResourceError as error:  # no answer could be written to a full disk
        sys.exit(errno.ENOSPC if error.resource == "storage" else errno.ENOMEM)


if __name__ == "__main__":
    main()
