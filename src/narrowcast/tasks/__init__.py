"""List what models are for. To add a task, add a file here and an entry below."""

from narrowcast.graph.signature import ModelInfo
from narrowcast.tasks.answering import Answering
from narrowcast.tasks.base import Task
from narrowcast.tasks.chat import Chat
from narrowcast.tasks.detection import Detection
from narrowcast.tasks.embedding import Embedding
from narrowcast.tasks.filling import Filling
from narrowcast.tasks.multi_label import MultiLabel
from narrowcast.tasks.tagging import Tagging

TASKS: list[type[Task]] = [Embedding, Tagging, Answering, MultiLabel, Detection, Filling, Chat]


def choose_task(model: ModelInfo) -> Task:
    """Return the first task that the model's files name, and that its graph bears out."""
    return next((kind for kind in TASKS if kind.accepts(model)), Task)(model)
