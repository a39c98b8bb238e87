"""The process that has PyTorch: `python -m narrowcast.export.child ACTION CHECKPOINT FOLDER`."""

import os
import sys
import threading
from pathlib import Path

from narrowcast.errors import InputError
from narrowcast.errors.wording import excerpt
from narrowcast.export import REFUSED


def export(checkpoint: Path, folder: Path) -> None:
    """Write the graphs, and a `tokenizer.json` if the checkpoint has only older files."""
    from narrowcast.export.graphs import export_graphs
    from narrowcast.export.loading import load_model, load_tokenizer
    from narrowcast.export.writing import save_graph
    from narrowcast.graph.config import TOKENIZER
    from narrowcast.graph.selection import GRAPH_FOLDER

    model, tokenizer = load_model(checkpoint), load_tokenizer(checkpoint)
    for name, graph in export_graphs(model, tokenizer, checkpoint):
        save_graph(graph, folder / GRAPH_FOLDER / name)
    if hasattr(tokenizer, "backend_tokenizer") and not (checkpoint / TOKENIZER).exists():
        tokenizer.backend_tokenizer.save(str(folder / TOKENIZER))


def run(checkpoint: Path, folder: Path) -> None:
    """Replace each feed in `folder` by the outputs of one plain forward pass."""
    import numpy as np
    import torch

    from narrowcast.export.graphs import accepted, tensors_of
    from narrowcast.export.loading import load_model

    model = load_model(checkpoint)
    for file in list(folder.iterdir()):
        with np.load(file) as arrays, torch.no_grad():
            feed = accepted(model, {name: torch.from_numpy(arrays[name]) for name in arrays})
            outputs = tensors_of(model(**feed))
        np.savez(file, **{name: value.numpy() for name, value in outputs.items()})


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(action: str, checkpoint: str, folder: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    code = REFUSED
    try:
        {"export": export, "run": run}[action](Path(checkpoint), Path(folder))
        code = 0
    except InputError as error:
        print(f"\n{error}")
    except Exception as error:  # PyTorch's errors have no common root
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        cause = f"{type(error).__name__}: {excerpt(' '.join(str(error).split()), 300)}"
        if action == "run":
            print(f"\nthe checkpoint fails in PyTorch on these samples ({cause}): check the data")
        else:
            print(f"\nthe checkpoint cannot be exported ({cause}): export it to ONNX yourself")
    sys.stdout.flush()
    os._exit(code)  # PyTorch takes seconds to shut down


if __name__ == "__main__":
    main(*sys.argv[1:])
