"""A whole backend: ONNX's reference evaluator."""

from dataclasses import dataclass

import onnx
from onnx.reference import ReferenceEvaluator

from narrowcast.backends.base import Backend, Session


class Evaluated(Session):
    def __init__(self, path):
        self._evaluator = ReferenceEvaluator(onnx.load(path))

    def run(self, feed, outputs=None):
        names = outputs or self._evaluator.output_names
        return dict(zip(names, self._evaluator.run(names, dict(feed)), strict=True))


@dataclass(frozen=True)
class Evaluator(Backend):
    why_untimed = "an evaluator, latency not measured"

    def open(self, path, *, profile=None):
        return Evaluated(path)
