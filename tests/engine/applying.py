"""Applies plans that a test chooses, in place of the search."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from narrowcast.measure.kernels import find_departures
from narrowcast.measure.placement import KernelCheck
from narrowcast.measure.runner import write_drafts
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import prepare
from narrowcast.pipeline.stages import calibrate
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.results.deliver import deliver
from narrowcast.search.options import usable_recipes
from narrowcast.spec import Spec


class Bench:
    def __init__(self, job, calibrated):
        self.job, self.rewrites = job, calibrated.provenance.rewrites
        self.harness, self.traces = calibrated.harness, calibrated.traces
        self.builder = calibrated.builder()
        self.context = context = calibrated.context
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
        (file,) = deliver(self.builder, choices, None).everything
        return Path(shutil.copyfile(file, self.job.model.with_name("tuned.onnx")))


@contextmanager
def open_bench(model, data, **options):
    spec = Spec(**{"metric": "relative_l2", "emulate": True, "max_size": 1} | options)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(model=model, data=data, spec=spec, work_dir=Path(folder))
        with prepare(job) as prepared:
            yield Bench(job, calibrate(prepared, usable_recipes(spec)))
