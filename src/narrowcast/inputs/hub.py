"""Downloads `hf://OWNER/REPO[@REVISION][/PATH]` from the Hugging Face Hub."""

import contextlib
import functools
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from narrowcast.errors import InputError
from narrowcast.errors.wording import excerpt
from narrowcast.files.archive import inside, is_clutter, link_or_copy
from narrowcast.graph.selection import ROOT, Name, by_base_name, with_root_configs
from narrowcast.inputs.folders import gather_folder

SCHEME = "hf://"
_REVISION = r"refs/pr/\d+|refs/convert/[\w.-]+|[^/\s]+"
"""As in the Hub's own library, a slash in any other revision is written `%2F`."""
_ADDRESS = re.compile(rf"hf://([\w.-]+/[\w.-]+)(?:@({_REVISION}))?(?:/(.*))?")


@dataclass(frozen=True)
class _Address:
    repo: str
    revision: str | None
    file: PurePosixPath
    """This is a file or a folder of the repository."""

    def __str__(self) -> str:
        return f"{SCHEME}{self.repo}@{self.revision}" + f"/{self.file}" * (self.file != ROOT)


def is_hub_address(source: object) -> bool:
    return isinstance(source, str) and source.startswith(SCHEME)


def pin(address: str) -> str:
    """Return the address at the commit that its revision names now, or last did if offline."""
    return str(_pinned(address))


def fetch_file(address: str) -> Path:
    """The file in the Hub's local cache. `HF_TOKEN` opens a private repository."""
    if _parse(address).file == ROOT:
        raise InputError(f"{address} does not name a file on the Hub: write hf://OWNER/REPO/FILE")
    return _download(_pinned(address))


def fetch_model(address: str, scratch: Path) -> Path:
    """A file with its external data beside it, or a folder in `scratch` of links to the cache."""
    from narrowcast.graph.load import external_data_locations

    model = _pinned(address)
    if model.file.suffix.lower() not in (".onnx", ".zip"):
        names = _list_files(model)
        if model.file not in names:
            return _fetch_folder(model, with_root_configs(names, model.file), scratch)
    path = _download(model)
    for location in external_data_locations(path):
        _download(replace(model, file=model.file.parent / location))
    return path


def fetch_beside(address: str, names: Collection[str]) -> None:
    """Also download those of these files that the model's folder or the repository's root has."""
    model = _pinned(address)
    near = by_base_name(_list_files(model), model.file.parent) if names else {}
    for name in near.keys() & names:
        _download(replace(model, file=near[name]))


def _fetch_folder(model: _Address, names: Mapping[Name, Name], scratch: Path) -> Path:
    if not names:
        raise InputError(f"{model.repo} has no file or folder {model.file}: check the name")
    fetch = functools.cache(lambda name: _download(replace(model, file=names[name])))
    needed = gather_folder(names, fetch, f"{SCHEME}{model.repo / model.file}")
    folder = scratch / "hub" / Name(model.repo).name
    for name in [*needed.files, *needed.left_out, *needed.strays]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in needed.files:
            link_or_copy(needed.files[name], folder / name)
        else:
            (folder / name).touch()
    return folder


def _pinned(address: str) -> _Address:
    import huggingface_hub

    given = _parse(address)
    with _explained(f"look up {given.repo}", given):
        found = huggingface_hub.resolve_revision(given.repo, revision=given.revision)
    return replace(given, revision=found.resolved)


def _parse(address: str) -> _Address:
    match = _ADDRESS.fullmatch(address)
    file = match and (inside(match[3]) if match[3] else ROOT)
    if match is None or file is None or inside(match[1]) is None:
        raise InputError(
            f"{address} is not an address on the Hub: write hf://OWNER/REPO[/FOLDER] or "
            "hf://OWNER/REPO/FILE, such as hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        )
    return _Address(match[1], match[2] and unquote(match[2]), file)


def _list_files(address: _Address) -> list[Name]:
    import huggingface_hub

    with _explained(f"list the files of {address.repo}", address):
        # This downloads no file, but keeps the commit's listing for use offline.
        with _quiet():
            huggingface_hub.snapshot_download(
                address.repo, revision=address.revision, allow_patterns=[]
            )
        listed = huggingface_hub.get_cached_repo_tree(address.repo, revision=address.revision)
    names = (inside(file.path) for file in listed)
    return [name for name in names if name and not is_clutter(name)]


def _download(address: _Address) -> Path:
    import huggingface_hub

    repo, file = address.repo, str(address.file)
    with _explained(f"download {file} from {repo}", address):
        return Path(str(huggingface_hub.hf_hub_download(repo, file, revision=address.revision)))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    library = logging.getLogger("huggingface_hub")
    level = library.level
    library.setLevel(logging.ERROR)
    try:
        with disable_progress_bars():
            yield
    finally:
        library.setLevel(level)


@contextlib.contextmanager
def _explained(action: str, address: _Address) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        yield
    except GatedRepoError:
        raise InputError(
            f"cannot {action}, which is gated: ask for access at https://huggingface.co/"
            f"{address.repo}, and set HF_TOKEN to a token of the account that has it"
        ) from None
    except RevisionNotFoundError:
        raise InputError(
            f'cannot {action}, which has no revision "{address.revision}": give a branch, a tag, '
            "a commit or refs/pr/NUMBER, and write a slash in a branch's name as %2F"
        ) from None
    except Exception as error:  # the library's errors have no common root
        # The library's own text starts with a request's id and address, and ends with the cause.
        cause = getattr(error, "server_message", None) or str(error)
        raise InputError(
            f"cannot {action} ({excerpt(cause, 300)}): check the name and the network, and "
            "set HF_TOKEN for a private repository"
        ) from None
