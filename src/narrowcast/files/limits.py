"""Bounds on what an input may cost, checked before the cost is paid."""

from dataclasses import dataclass

from narrowcast.errors import LimitError

__all__ = ["DEFAULT_LIMITS", "LimitError", "Limits"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    unpacked_bytes: int = 256 * 2**30
    """Of one archive, nested arrays included."""
    members: int = 1_000_000
    """Files in one archive."""
    graph_depth: int = 24
    """Levels of If, Loop and Scan bodies inside one another."""

    def check_unpacked(self, size: int, name: str) -> None:
        if size > self.unpacked_bytes:
            raise LimitError(
                f"{name} unpacks to {size:,} bytes, over the limit of {self.unpacked_bytes:,}: "
                "send less, or raise the limit on unpacked size"
            )

    def check_members(self, count: int, name: str) -> None:
        if count > self.members:
            raise LimitError(
                f"{name} holds {count:,} files, over the limit of {self.members:,}: "
                "send fewer, or raise the limit on the member count"
            )

    def check_depth(self, depth: int, name: str) -> None:
        if depth > self.graph_depth:
            raise LimitError(
                f"{name} nests subgraphs more than {self.graph_depth} deep: "
                "flatten the model, or raise the limit on graph nesting"
            )


DEFAULT_LIMITS = Limits()
