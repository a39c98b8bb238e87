"""Applies plans that a test chooses, in place of the search."""

import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from narrowcast.measure.calibration import observe
from narrowcast.measure.clock import Clock
from narrowcast.measure.shapes import trace_scenes
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import prepare_study
from narrowcast.pipeline.tune import make_context
from narrowcast.recipes.lowering import Choice
from narrowcast.results.deliver import deliver
from narrowcast.search.options import usable_recipes
from narrowcast.spec import Spec


class Bench:
    def __init__(self, study, context):
        self.study, self.context = study, context
        self.choices = {
            op.name: [
                Choice(op, recipe, offer)
                for recipe in usable_recipes(study)
                if not isinstance(offer := recipe.offer(op, context), str | None)
            ]
            for op in study.ops
        }

    def uniform(self, name):
        return [c for choices in self.choices.values() for c in choices if c.recipe.name == name]

    def write(self, choices):
        (file,) = deliver(self.study, self.context, choices).everything
        return Path(shutil.copyfile(file, self.study.job.model.with_name("tuned.onnx")))


@contextmanager
def open_bench(model, data, **options):
    spec = Spec(metric="relative_l2", emulate=options.get("target", "cpu") != "cpu", **options)
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        job = Job(model=model, data=data, spec=spec, work_dir=Path(folder))
        study = prepare_study(job, Clock(None, job.on_progress))
        context = make_context(study)
        observations, _ = observe(study, context, usable_recipes(study), trace_scenes(study))
        with observations:
            yield Bench(study, replace(context, observations=observations))
