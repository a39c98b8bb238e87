"""Lays a stored result out for a model server, in a short-lived process that parses its graphs."""

import subprocess
import sys
from pathlib import Path

from narrowcast.errors import ModelError, ServerError
from narrowcast.files import sniff
from narrowcast.files.archive import unpack_zip
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.inputs.packing import write_zip
from narrowcast.inputs.saving import files_under
from narrowcast.layouts import lay_out
from narrowcast.service.subprocesses import child_environment, describe_exit, module_command
from narrowcast.spec import Spec


def replace_by_layout(result: Path, spec: Spec) -> None:
    """Replace a result's file by a zip in the spec's layout. Its folder serves as scratch."""
    options = spec.model_dump_json(include={"layout", "target", "threads"})
    command = [*module_command(__name__), str(result), options]
    if code := subprocess.run(command, env=child_environment()).returncode:
        raise ServerError(f"laying the result out ended with {describe_exit(code)}: see the log")


def main(result: Path, spec: Spec) -> None:
    (root := result.with_name("files")).mkdir()
    if sniff.is_zip(sniff.read_head(result, result.name, ModelError)):
        unpack_zip(result, root, name="the result", limits=DEFAULT_LIMITS, error=ModelError)
    else:
        result.replace(root / "model.onnx")
    write_zip(result, files_under(lay_out(root, spec)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Spec.model_validate_json(sys.argv[2]))
