"""`narrowcast tune`: its flags. `tune_run` does the work."""

from pathlib import Path
from typing import Annotated, Any

import typer

from narrowcast.cli.options import (
    AsJson,
    ContextTokens,
    Home,
    Model,
    NewTokens,
    Out,
    State,
    resolve_home,
)
from narrowcast.goals import GOALS
from narrowcast.targets import TARGETS


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def _switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def tune(
    command: typer.Context,
    model: Model,
    data: Annotated[
        Path | None, _option("PATH", "Samples: a file, folder or zip. [default: generated]")
    ] = None,
    out: Out = None,
    report: Annotated[
        list[Path] | None, _option("FILE", "Write the report, as .json or .html. May be repeated.")
    ] = None,
    plan: Annotated[Path | None, _option("FILE", "Write the plan as JSON.")] = None,
    spec: Annotated[Path | None, _option("FILE", "Options as YAML or JSON. Flags win.")] = None,
    server: Annotated[
        str | None, _option("URL", "Run there. Its key comes from NARROWCAST_API_KEY.")
    ] = None,
    device: Annotated[
        str | None, _option("NAME", "With --server: a worker's label or hardware.")
    ] = None,
    priority: Annotated[int | None, _option("N", "With --server: higher runs first.")] = None,
    home: Home = None,
    as_json: AsJson = False,
    min_speedup: Annotated[
        float | None, _option("X", "A limit: the least measured speed-up.")
    ] = None,
    max_size: Annotated[
        str | None, _option("SIZE", "A limit: such as 30MB, or a share of the original, as 0.25.")
    ] = None,
    metric: Annotated[str | None, _option("NAME", "[default: chosen from the outputs]")] = None,
    tolerance: Annotated[float | None, _option("T", "The loss allowed. [default: 0.01]")] = None,
    absolute: Annotated[
        bool | None, _switch("--absolute", "T is not relative to the fp32 score.")
    ] = None,
    output: Annotated[
        str | None, _option("NAME", "The model's output, or slice of one, that the metric reads.")
    ] = None,
    also: Annotated[
        list[str] | None, _option("METRIC[:T[:OUTPUT]]", "A further requirement. May be repeated.")
    ] = None,
    confidence: Annotated[
        float | None, _option("LEVEL", "Accept only a plan confirmed at this level, such as 0.95.")
    ] = None,
    holdout: Annotated[
        float | None, _option("SHARE", "Samples kept for the verdict. [default: 0.25]")
    ] = None,
    buckets: Annotated[
        str | None, _option("auto|none|NAME=LENGTH,...", "Groups by length. [default: auto]")
    ] = None,
    objective: Annotated[str | None, _option("|".join(GOALS), "[default: latency]")] = None,
    target: Annotated[str | None, _option("|".join(TARGETS), "[default: cpu]")] = None,
    precisions: Annotated[
        str | None, _option("P,P,...", "Of fp16, bf16, fp8, int8, int4. [default: the target's]")
    ] = None,
    batch_size: Annotated[int | None, _option("N", "Of the deployment. [default: 1]")] = None,
    threads: Annotated[int | None, _option("N", "Of the deployment. [default: all cores]")] = None,
    context: ContextTokens = None,
    new_tokens: NewTokens = None,
    state: State = None,
    timeout: Annotated[float | None, _option("SECONDS", "Limit the search's time.")] = None,
    max_trials: Annotated[int | None, _option("N", "Limit the whole-model trials.")] = None,
    seed: Annotated[int | None, _option("N", "Decides the split. [default: 0]")] = None,
    full_range_int8: Annotated[
        bool | None, _switch("--full-range-int8", "8-bit weights, for CPUs that do not saturate.")
    ] = None,
    keep_fp32_weights: Annotated[
        bool | None, _switch("--keep-fp32-weights", "Cast weights to half precision at run time.")
    ] = None,
    lower_io: Annotated[
        bool | None, _switch("--lower-io", "Let inputs and outputs become half precision.")
    ] = None,
    emulate: Annotated[
        bool | None, _switch("--emulate", "Emulate a GPU target even where there is a GPU.")
    ] = None,
    require_device: Annotated[
        bool | None, _switch("--require-device", "Never emulate a GPU target.")
    ] = None,
    tokenizer: Annotated[
        str | None, _option("FILE", "Text: its tokenizer.json. [default: beside the data or model]")
    ] = None,
    max_length: Annotated[int | None, _option("N", "Text: the tokens kept of each.")] = None,
    columns: Annotated[
        str | None, _option("A,B,...", "Tables: the text or feature columns, by name or number.")
    ] = None,
    label_column: Annotated[str | None, _option("NAME", "Tables: the labels, or `none`.")] = None,
    labels: Annotated[
        Path | None,
        _option("FILE", "Images, audio: a table of names and labels. Arrays: a .npy file."),
    ] = None,
    classes: Annotated[
        str | None, _option("A,B,...", "The classes' names, in the order of the model's scores.")
    ] = None,
    preprocessor: Annotated[
        str | None,
        _option("FILE", "A preprocessor_config.json. [default: beside the data or model]"),
    ] = None,
    resize: Annotated[str | None, _option("N|HxW", "Images: the shorter side, or both.")] = None,
    max_side: Annotated[int | None, _option("N", "Images: a limit on the longer side.")] = None,
    crop: Annotated[str | None, _option("N|HxW", "Images: the centre that is kept.")] = None,
    letterbox: Annotated[
        bool | None, _switch("--letterbox", "Images: fit each in whole, and pad with grey.")
    ] = None,
    interpolation: Annotated[
        str | None, _option("NAME", "Images: nearest, bilinear, bicubic or lanczos.")
    ] = None,
    scale: Annotated[
        float | None, _option("X", "Images: multiplies the 0..255 pixels. [default: 1/255]")
    ] = None,
    mean: Annotated[str | None, _option("R,G,B", "Images: subtracted after scaling.")] = None,
    std: Annotated[str | None, _option("R,G,B", "Images: divides after that.")] = None,
    bgr: Annotated[bool | None, _switch("--bgr", "Images: the model wants blue first.")] = None,
) -> None:
    """Find the fastest, smallest or most accurate model within a tolerance and other limits.

    Exits with 0 for an accepted model, 2 for bad input, and 3 when no lowering both meets the
    tolerance and gains enough, or a limit is missed. With 3 the model and report are still written.
    """
    from narrowcast.cli.spec_file import build_spec
    from narrowcast.cli.tune_run import Remote, Request, run_tune
    from narrowcast.inputs.sources import Attached

    request = Request(
        model=model,
        data=data,
        attached=Attached(tokenizer, preprocessor, labels),
        spec=build_spec(spec, command.params),
        spec_file=spec,
        out=out,
        reports=report or [],
        plan=plan,
        remote=Remote(server, device, priority),
        home=resolve_home(home),
        as_json=as_json,
    )
    raise typer.Exit(run_tune(request))
