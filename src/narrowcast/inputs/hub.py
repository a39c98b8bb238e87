"""Downloads `hf://OWNER/REPO[@REVISION]/FILE` from the Hugging Face Hub. No server calls this."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from narrowcast.errors import InputError
from narrowcast.files.archive import inside
from narrowcast.wording import excerpt

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([\w.-]+))?/(.+)")


@dataclass(frozen=True)
class _Address:
    repo: str
    revision: str | None
    file: PurePosixPath


def is_hub_address(source: object) -> bool:
    return isinstance(source, str) and source.startswith(SCHEME)


def fetch_file(address: str) -> Path:
    """The file in the Hub's local cache. `HF_TOKEN` opens a private repository."""
    return _download(_parse(address))


def fetch_model(address: str) -> Path:
    """Like `fetch_file`, with the model's external data beside it."""
    from narrowcast.graph.load import external_data_locations

    model = _parse(address)
    path = _download(model)
    for location in external_data_locations(path):
        _download(replace(model, file=model.file.parent / location))
    return path


def fetch_beside(address: str, names: Iterable[str]) -> None:
    """Also download those of these files that the model's folder or the repository's root has."""
    model = _parse(address)
    for name in names:
        for folder in dict.fromkeys((model.file.parent, PurePosixPath())):
            with contextlib.suppress(InputError):
                _download(replace(model, file=folder / name))
                break


def _parse(address: str) -> _Address:
    match = _ADDRESS.fullmatch(address)
    file = match and inside(match[3])
    if match is None or file is None:
        raise InputError(
            f"{address} does not name a file on the Hub: write hf://OWNER/REPO/FILE, such as "
            "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        )
    return _Address(match[1], match[2], file)


def _download(address: _Address) -> Path:
    import huggingface_hub

    repo, file = address.repo, str(address.file)
    try:
        return Path(str(huggingface_hub.hf_hub_download(repo, file, revision=address.revision)))
    except Exception as error:  # the library's errors have no common root
        raise InputError(
            f"cannot download {file} from {repo} ({excerpt(str(error), 100)}): check the name and "
            "the network, and set HF_TOKEN for a private repository"
        ) from None
