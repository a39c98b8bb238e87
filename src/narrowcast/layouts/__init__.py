"""Lay a result out for a model server. To add a layout, add a file here and an entry below."""

import shutil
import tempfile
from pathlib import Path

from narrowcast.errors import SpecError
from narrowcast.files.archive import walk
from narrowcast.graph.selection import Name, is_graph, own_graphs
from narrowcast.graph.signature import ModelInfo
from narrowcast.layouts.base import Graph, Layout
from narrowcast.layouts.mlflow import Mlflow
from narrowcast.layouts.triton import Triton
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS, cuda
from narrowcast.targets.base import CPU_PROVIDER, ONNX_RUNTIME

LAYOUTS: dict[str, Layout] = {"triton": Triton(), "mlflow": Mlflow()}
"""A result is made in the layout `hub`, which is that of its original."""
_PROVIDERS = {CPU_PROVIDER, cuda.PROVIDER}


def check_layout(spec: Spec, model: ModelInfo) -> None:
    if (layout := LAYOUTS.get(spec.layout)) is None:
        return
    target = TARGETS[spec.target]
    if target.runtime != ONNX_RUNTIME or not _PROVIDERS.issuperset(target.providers):
        obstacle: str | None = f'would not run the model on target "{spec.target}"'
    else:
        obstacle = layout.obstacle(model)
    if obstacle:
        raise SpecError(f'layout "{spec.layout}" {obstacle}: choose the layout "hub"')


def lay_out(root: Path, spec: Spec) -> Path:
    """Move the files under `root` into the job's layout, in a folder beside it, and return that."""
    from narrowcast.graph.inspect import describe_member
    from narrowcast.graph.load import external_data_locations, load_graph

    if (layout := LAYOUTS.get(spec.layout)) is None:
        return root
    names, graphs = set(walk(root)), []
    found = set(filter(is_graph, names))
    for name in sorted(own_graphs(found)):
        data = {
            Name(part): root / name.parent / part for part in external_data_locations(root / name)
        }
        graphs.append(Graph(root / name, data, describe_member(name.name, load_graph(root / name))))
    weights = {file for graph in graphs for file in graph.data.values()}
    others = {name: root / name for name in names - found if root / name not in weights}
    folder, moved = Path(tempfile.mkdtemp(dir=root.parent)), dict[Path, Path]()
    for name, content in layout.files(graphs, others, spec).items():
        (place := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            place.write_text(content, encoding="utf-8")
        elif content in moved:
            shutil.copyfile(moved[content], place)
        else:
            moved[content] = content.replace(place)
    return folder
