"""Applies plans that a test chooses, in place of the search."""

import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from narrowcast.measure.calibration import calibrate
from narrowcast.measure.kernels import find_departures
from narrowcast.measure.placement import KernelCheck
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.shapes import trace_shapes
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import prepare
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.results.deliver import deliver
from narrowcast.search.options import usable_recipes
from narrowcast.spec import Spec


class Bench:
    def __init__(self, job, harness, context, traces, rewrites):
        self.rewrites = rewrites
        self.job, self.harness, self.context, self.traces = job, harness, context, traces
        self.choices = {
            op.name: [
                Choice(op, recipe, offer)
                for recipe in usable_recipes(job.spec)
                if not isinstance(offer := recipe.offer(op, context), str | None)
            ]
            for op in context.ops
        }

    def uniform(self, name):
        return [c for choices in self.choices.values() for c in choices if c.recipe.name == name]

    def has_kernel(self, choice):
        return KernelCheck(self.harness, self.context, self.traces).why_missing(choice) is None

    def departures(self, choices):
        drafts = write_drafts(lower_models(choices, self.context), self.context.network)
        return find_departures(self.harness, drafts, self.context.ops, choices)

    def write(self, choices):
        options = {"lower_io": False, "batch_size": 1, "links": {}}
        delivery = deliver(self.context, choices, self.job.work_dir, **options)
        (file,) = delivery.everything
        return Path(shutil.copyfile(file, self.job.model.with_name("tuned.onnx")))


@contextmanager
def open_bench(model, data, **options):
    spec = Spec(**{"metric": "relative_l2", "emulate": True, "max_size": 1} | options)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(model=model, data=data, spec=spec, work_dir=Path(folder))
        with prepare(job) as prepared:
            harness, context = prepared.harness, prepared.context
            traces = trace_shapes(harness, context.network)
            with calibrate(harness, context, usable_recipes(spec), traces) as calibration:
                yield Bench(
                    job,
                    harness,
                    replace(context, calibration=calibration),
                    traces,
                    prepared.provenance.rewrites,
                )
