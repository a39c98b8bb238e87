"""Writing text, also as the turns of a conversation."""

from typing import Any

from narrowcast.graph.signature import ModelInfo
from narrowcast.tasks.base import Task, Template, is_of

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Chat(Task):
    title = "text generation"
    text_lists = ("messages", "conversations", "conversation")
    writes_marks = True

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        is_named = is_of(model, "ForCausalLM") or is_of(model, "LMHeadModel")
        return is_named or any(member.is_causal for member in model.members)

    def text_of(self, parts: list[Any], template: Template) -> str:
        return template(list(map(_message, parts)))


def _message(turn: Any) -> dict[str, Any]:
    if isinstance(turn, dict) and "role" in turn:
        return turn | {"role": _plain(turn["role"])}
    if isinstance(turn, dict) and turn.keys() >= {"from", "value"}:
        role = _plain(turn["from"])
        return {"role": _SHAREGPT_ROLES.get(role, role), "content": turn["value"]}
    raise ValueError('a turn is not like {"role": "user", "content": "..."}')


def _plain(role: object) -> str:
    """A template would write "User" as it is, which the model has never seen."""
    return str(role).strip().lower()
