"""Groups samples into the batches that a model can take."""

from collections.abc import Iterable, Iterator, Sequence

from narrowcast.errors import DataError
from narrowcast.graph.signature import MemberInfo, ModelInfo, ValueInfo


def fixed_batch_size(inputs: Iterable[ValueInfo]) -> int | None:
    """The batch size that these inputs insist on, if any."""
    sizes = {
        value.name: size
        for value in inputs
        if value.shape and isinstance(size := value.shape[value.batch_axis], int)
    }
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        listed = ", ".join(f'{size} for "{name}"' for name, size in sizes.items())
        raise DataError(
            f"the model fixes axis 0 at {listed}, so samples cannot be stacked along it: "
            "give a folder of .npz files, each one complete feed"
        )
    return next(iter(sizes.values()), None)


def chunks(
    indexes: Sequence[int], batch_size: int, fixed: int | None
) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """Each batch's samples, and the rows to feed: the samples, repeated up to a fixed size."""
    size = fixed or batch_size
    for start in range(0, len(indexes), size):
        samples = tuple(int(index) for index in indexes[start : start + size])
        yield samples, [samples[row % len(samples)] for row in range(fixed or len(samples))]


def member_name(model: ModelInfo, member: MemberInfo) -> str | None:
    """See `Batch.member`."""
    return member.name if len(model.members) > 1 else None


def unfed_notes(model: ModelInfo, fed: Iterable[str]) -> list[str]:
    names = set(fed)
    return [f"No sample is for {m.name}." for m in model.members if m.name not in names]
