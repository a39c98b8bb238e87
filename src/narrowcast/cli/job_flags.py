"""The flags that `tune` and `check` share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from narrowcast.cli.options import AsJson, ContextTokens, Home, NewTokens, State
from narrowcast.targets import TARGETS


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def with_job_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared flags to a command, which finds their values in its context's `params`."""
    own, shared = (inspect.signature(each).parameters for each in (command, _shared))

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(**{name: given[name] for name in own})

    run.__signature__ = inspect.Signature([*own.values(), *shared.values()])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | _shared.__annotations__
    return run


def _shared(
    report: Annotated[
        list[Path] | None, option("FILE", "Write the report, as .json or .html. May be repeated.")
    ] = None,
    quote_samples: Annotated[
        bool | None, switch("--quote-samples", "Show samples' text and names, not only indexes.")
    ] = None,
    spec: Annotated[Path | None, option("FILE", "Options as YAML or JSON. Flags win.")] = None,
    server: Annotated[
        str | None, option("URL", "Run there. Its key comes from NARROWCAST_API_KEY.")
    ] = None,
    device: Annotated[
        str | None, option("NAME", "With --server: a worker's label or hardware.")
    ] = None,
    priority: Annotated[int | None, option("N", "With --server: higher runs first.")] = None,
    name: Annotated[
        str | None, option("NAME", "With --server: the model's name, for its history.", "--name")
    ] = None,
    tag: Annotated[
        list[str] | None, option("TAG", "With --server: tag the job. May be repeated.", "--tag")
    ] = None,
    home: Home = None,
    as_json: AsJson = False,
    min_speedup: Annotated[
        float | None, option("X", "A limit: the least measured speed-up.")
    ] = None,
    max_size: Annotated[
        str | None, option("SIZE", "A limit: such as 30MB, or a share of the original, as 0.25.")
    ] = None,
    metric: Annotated[str | None, option("NAME", "[default: chosen from the outputs]")] = None,
    tolerance: Annotated[
        float | None, option("T", "The loss allowed, relative to the fp32 score. [default: 0.01]")
    ] = None,
    absolute: Annotated[
        bool | None, switch("--absolute", "T is not relative to the fp32 score.")
    ] = None,
    output: Annotated[
        str | None, option("NAME", "The model's output, or slice of one, that the metric reads.")
    ] = None,
    also: Annotated[
        list[str] | None, option("METRIC[:T[:OUTPUT]]", "A further requirement. May be repeated.")
    ] = None,
    ignore_output: Annotated[
        list[str] | None, option("NAME", "Do not hold this output to fp32's. May be repeated.")
    ] = None,
    accept: Annotated[
        str | None, option("likely|unverified", "Exit with 0 on evidence as weak as this.")
    ] = None,
    confidence: Annotated[
        float | None, option("LEVEL", "Accept only a plan confirmed at this level, such as 0.95.")
    ] = None,
    buckets: Annotated[
        str | None, option("auto|none|NAME=LENGTH,...", "Groups by length. [default: auto]")
    ] = None,
    target: Annotated[str | None, option("|".join(TARGETS), "[default: cpu]")] = None,
    runtime_version: Annotated[
        str | None, option("X.Y", "The oldest ONNX Runtime that must run the result.")
    ] = None,
    batch_size: Annotated[
        int | None, option("N", "Of the deployment. 1 rules out batches. [default: timed at 1]")
    ] = None,
    threads: Annotated[int | None, option("N", "Of the deployment. [default: all cores]")] = None,
    context: ContextTokens = None,
    new_tokens: NewTokens = None,
    state: State = None,
    seed: Annotated[int | None, option("N", "Decides the split. [default: 0]")] = None,
    tokenizer: Annotated[
        str | None, option("FILE", "Text: its tokenizer.json. [default: beside the data or model]")
    ] = None,
    max_length: Annotated[int | None, option("N", "Text: the tokens kept of each.")] = None,
    columns: Annotated[
        str | None, option("A,B,...", "Tables: the text or feature columns, by name or number.")
    ] = None,
    label_column: Annotated[str | None, option("NAME", "Tables: the labels, or `none`.")] = None,
    group_column: Annotated[
        str | None, option("NAME", "Tables, arrays: each sample's query or other group, or `none`.")
    ] = None,
    labels: Annotated[
        Path | None,
        option("FILE", "Images, audio: a table of names and labels. Arrays: a .npy file."),
    ] = None,
    classes: Annotated[
        str | None, option("A,B,...", "The classes' names, in the order of the model's scores.")
    ] = None,
    preprocessor: Annotated[
        str | None,
        option("FILE", "A preprocessor_config.json. [default: beside the data or model]"),
    ] = None,
    resize: Annotated[str | None, option("N|HxW", "Images: the shorter side, or both.")] = None,
    max_side: Annotated[int | None, option("N", "Images: a limit on the longer side.")] = None,
    crop: Annotated[str | None, option("N|HxW", "Images: the centre that is kept.")] = None,
    letterbox: Annotated[
        bool | None, switch("--letterbox", "Images: fit each in whole, and pad with grey.")
    ] = None,
    interpolation: Annotated[
        str | None, option("NAME", "Images: nearest, bilinear, bicubic or lanczos.")
    ] = None,
    scale: Annotated[
        float | None, option("X", "Images: multiplies the 0..255 pixels. [default: 1/255]")
    ] = None,
    mean: Annotated[str | None, option("R,G,B", "Images: subtracted after scaling.")] = None,
    std: Annotated[str | None, option("R,G,B", "Images: divides after that.")] = None,
    bgr: Annotated[bool | None, switch("--bgr", "Images: the model wants blue first.")] = None,
) -> None:
    """This function only declares flags."""
