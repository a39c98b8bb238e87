"""Object detection, as DETR and its like do it."""

from narrowcast.graph.signature import ModelInfo
from narrowcast.tasks.base import Task, is_of


class Detection(Task):
    title = "object detection"
    has_relative_boxes = True

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        ending = "ForObjectDetection" * model.is_checkpoint  # a graph's outputs say enough
        return is_of(model, ending, logits=3, pred_boxes=3)

    def metric(self, *, has_labels: bool) -> str:
        return "map"
