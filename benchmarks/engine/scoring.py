"""Batches and scores in NumPy alone, so that the product's code plays no part in judging it."""

from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]
Batch = tuple[Feed, np.ndarray | None]


def read_batches(path: Path, size: int) -> list[Batch]:
    arrays = dict(np.load(path))
    labels = arrays.pop("label", None)
    spans = [slice(at, at + size) for at in range(0, len(next(iter(arrays.values()))), size)]
    return [
        (
            {name: rows[span] for name, rows in arrays.items()},
            None if labels is None else labels[span],
        )
        for span in spans
    ]


def sample_scores(metric: str, batch: Batch, output: np.ndarray, fp32: np.ndarray) -> np.ndarray:
    """Hits, cosines, or mean next-token losses."""
    feed, labels = batch
    if metric == "accuracy":
        return output.argmax(-1) == labels
    if metric == "perplexity":
        logits = output[:, :-1] - output[:, :-1].max(-1, keepdims=True)
        chosen = np.take_along_axis(logits, feed["input_ids"][:, 1:, None], -1)[..., 0]
        return (np.log(np.exp(logits).sum(-1)) - chosen).mean(-1)
    a, b = (values.reshape(len(values), -1).astype(np.float64) for values in (output, fp32))
    return (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))


def relative_loss(metric: str, tuned: float, fp32: float) -> float:
    """From the means of `sample_scores`."""
    return float(np.expm1(tuned - fp32) if metric == "perplexity" else 1 - tuned / fp32)
