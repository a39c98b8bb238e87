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
    graph_nodes: int = 250_000
    """In one ONNX file, with those of bodies and functions."""
    inlined_nodes: int = 50_000
    """Those of functions, once for each call. Inlining takes time by their square."""
    copied_bytes: int = 2**27
    """Of functions, once for each call after the first."""
    parquet_rows: int = 1_000_000
    parquet_bytes: int = 2**30
    """Of one Parquet table, once it is unpacked. A value counts at least 8 bytes."""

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

    def check_parquet(self, rows: int, size: int, name: str) -> None:
        if rows > self.parquet_rows or size > self.parquet_bytes:
            raise LimitError(
                f"{name} is over the limit for a Parquet table, of {self.parquet_rows:,} rows and "
                f"{self.parquet_bytes:,} bytes unpacked: give a sample, such as 5,000 rows"
            )

    def check_depth(self, depth: int, name: str) -> None:
        if depth > self.graph_depth:
            raise LimitError(
                f"{name} nests subgraphs more than {self.graph_depth} deep: "
                "flatten the model, or raise the limit on graph nesting"
            )

    def check_nodes(self, count: int, name: str) -> None:
        if count > self.graph_nodes:
            raise LimitError(
                f"{name} has more nodes than the limit of {self.graph_nodes:,}: "
                "simplify the model, or tune it in parts"
            )

    def check_inlining(self, nodes: int, copied: int, name: str) -> None:
        if nodes > self.inlined_nodes or copied > self.copied_bytes:
            raise LimitError(
                f"inlining the functions of {name} would add more than the limit of "
                f"{self.inlined_nodes:,} nodes or {self.copied_bytes:,} bytes: "
                "export the model without functions, or repeat them with a Loop"
            )


DEFAULT_LIMITS = Limits()
