"""`narrowcast convert`: applies a plan without a search."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from narrowcast.cli.options import AsJson, Force, Home, Model, Out, option, resolve_home
from narrowcast.cli.tables import list_written, printable
from narrowcast.files.stdout import stdout_to_stderr


def convert(
    command: typer.Context,
    model: Model,
    plan: Annotated[Path, option("FILE", "A plan as JSON or YAML, or a JSON report.")],
    data: Annotated[Path | None, option("PATH", "Samples to calibrate the recipes with.")] = None,
    out: Out = None,
    force: Force = False,
    spec: Annotated[Path | None, option("FILE", "The batch size, seed and preprocessing.")] = None,
    home: Home = None,
    as_json: AsJson = False,
) -> None:
    """Apply a plan, also to a retrained model of the same structure. There is no verdict."""
    from narrowcast.api import open_cache
    from narrowcast.cli.progress import show_progress
    from narrowcast.cli.spec_file import build_spec, read_plan_file, read_report
    from narrowcast.graph.selection import explain_strays
    from narrowcast.inputs.destinations import check_destination
    from narrowcast.inputs.saving import save_result
    from narrowcast.inputs.sources import Attached, default_destination, gather_sources
    from narrowcast.pipeline.convert import convert as apply_plan
    from narrowcast.pipeline.job import Job

    chosen, options = read_plan_file(plan)
    attached = Attached(command.params["tokenizer"], command.params["preprocessor"])
    with (
        tempfile.TemporaryDirectory(prefix="narrowcast-") as scratch,
        stdout_to_stderr(),
        show_progress() as show,
    ):
        sources = gather_sources(model, data, Path(scratch), attached)
        destination = out or default_destination(model, sources)
        inputs = [*sources.originals, *filter(None, [plan, spec])]
        check_destination(destination, inputs, sources.folder, force=force)
        job = Job(
            model=sources.model,
            data=sources.data,
            source=sources.address,
            spec=build_spec(spec, command.params, options),
            work_dir=Path(tempfile.mkdtemp(dir=scratch)),
            cache=open_cache(resolve_home(home)),
            on_progress=lambda progress: show(progress.stage, progress.fraction, progress.message),
        )
        converted = apply_plan(job, chosen, read_report(plan))
        is_folder = sources.folder is not None
        files = save_result(converted.root, destination, is_folder=is_folder, force=force)
    for note in explain_strays(sources.strays):
        print(printable(note), file=sys.stderr)
    if as_json:
        answer = {"files": list(map(str, files)), "lowered_ops": converted.lowered}
        print(json.dumps(answer | {"relative_l2": converted.distance}))
        return
    print(f"Converted {converted.lowered} ops. The accuracy is not verified.")
    print(converted.requires.sentence())
    if converted.distance is not None:
        print(f"On a few samples, the relative L2 distance from fp32 is {converted.distance:.3g}.")
    print(f"Wrote {list_written(files, destination)}")
