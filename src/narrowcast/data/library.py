"""Gives Transformers, which prepares the inputs of models that carry its configs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from narrowcast.errors import InputError
from narrowcast.errors.wording import excerpt


@contextmanager
def transformers_at_work(kind: type[InputError], failure: str) -> Iterator[Any]:
    """Yield the library, and raise what goes wrong in it as `kind`, starting with `failure`."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing
    import transformers

    try:
        yield transformers
    except (InputError, MemoryError):
        raise
    except ImportError as error:
        cause = excerpt(" ".join(str(error).split()), 100)
        remedy = 'PyTorch comes with `pip install ".[export]"`; ' * ("PyTorch" in cause)
        raise kind(f"{failure} ({cause}): {remedy}install what it lacks, or give arrays") from None
    except Exception as error:  # the library's errors have no common root
        cause = excerpt(" ".join(str(error).split()), 200)
        raise kind(f"{failure} ({cause}): give the files that came with the model") from None
