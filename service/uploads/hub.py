"""Fetches a model from the Hugging Face Hub, in a short-lived process that parses its graphs."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from narrowcast.errors import InputError, LimitError
from narrowcast.service.errors import ForbiddenError
from narrowcast.service.settings import Settings
from narrowcast.service.subprocesses import child_environment, describe_exit, module_command
from narrowcast.service.uploads.multipart import check_size

_REFUSED, _ADDRESS = 2, "fetched-from"
_VARIABLES = ("HF_*", "HUGGING_FACE_HUB_TOKEN", "*_PROXY", "SSL_CERT_*", "*_CA_BUNDLE")


def fetch_from_hub(address: str, folder: Path, settings: Settings) -> Path:
    """The model as one file under `folder`, as the command would send it."""
    if not settings.allow_hub:
        raise ForbiddenError(
            "this server does not download from the Hub: upload the model's files, "
            "or set NARROWCAST_ALLOW_HUB=true"
        )
    (work := folder / "hub").mkdir()
    (result := folder / "fetched").mkdir()
    places = dict.fromkeys(("HF_HUB_CACHE", "HF_XET_CACHE", "TMPDIR"), str(work))
    try:
        done = subprocess.run(
            [*module_command(__name__), address, result, str(int(settings.max_upload_bytes))],
            capture_output=True,
            text=True,
            env=child_environment(_VARIABLES) | places | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            timeout=settings.max_inspection_seconds,
        )
    except subprocess.TimeoutExpired:
        raise LimitError(
            f"downloading {address} took over {settings.max_inspection_seconds:g} seconds: "
            "upload its files, or raise NARROWCAST_MAX_INSPECTION_SECONDS"
        ) from None
    # A file that reached the limit was cut off there, which is then the cause of any failure.
    sizes = (file.stat().st_size for file in folder.rglob("*") if file.is_file())
    check_size(max(sizes, default=0), settings.max_upload_bytes)
    shutil.rmtree(work)
    if done.returncode == _REFUSED:
        raise InputError(done.stdout.strip())
    if done.returncode:
        raise InputError(
            f"downloading {address} ended with {describe_exit(done.returncode)}: try again, or "
            "upload its files"
        )
    return next(result.iterdir())


def fetched_address(folder: Path) -> str | None:
    """Return the address with its commit, if `fetch_from_hub` has used this folder."""
    return (folder / _ADDRESS).read_text(encoding="utf-8") if (folder / _ADDRESS).exists() else None


def main(address: str, result: Path, limit: int) -> None:
    from narrowcast.inputs.hub import fetch_model, pin
    from narrowcast.inputs.packing import packed_model

    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (limit + 1, limit + 1))
    try:
        (result.parent / _ADDRESS).write_text(pinned := pin(address), encoding="utf-8")
        with packed_model(fetch_model(pinned, Path(tempfile.mkdtemp()))) as packed:
            shutil.move(packed.resolve(), result / packed.name)
    except InputError as error:
        print(error)
        sys.exit(_REFUSED)
    except OSError as error:
        print(f"{address} could not be packed ({error.strerror}): it may be over the upload limit")
        sys.exit(_REFUSED)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
