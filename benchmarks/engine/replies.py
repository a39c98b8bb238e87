"""Scores and times builds of a model that generates text, side by side."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from benchmarks.engine.writers import Writer, open_writer

CONTEXT, NEW_TOKENS, TIMED_STEPS, SCORED_STEPS, ROUNDS = 256, 128, 16, 8, 15
TITLES = "Loss", "First token", "Each token", "Reply", "Against peer", "Size"


def in_turns(
    writers: Sequence[Writer], measure: Callable[[Writer, int], object], rounds: int = ROUNDS
) -> np.ndarray:
    """[writers, rounds, ...], without a first round that warms up."""
    found = [[] for _ in writers]
    for turn in range(rounds + 1):
        for index in np.roll(range(len(writers)), turn):
            found[index].append(measure(writers[index], turn))
    return np.array(found)[:, 1:]


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def perplexity(writer: Writer, texts: np.ndarray) -> float:
    losses = []
    for text in texts.tolist():
        writer.start()
        pieces = [text[:-SCORED_STEPS], *([token] for token in text[-SCORED_STEPS:-1])]
        scores = log_softmax(np.vstack([writer.read(piece) for piece in pieces]), axis=1)
        losses.append(-scores[range(len(scores)), text[1:]].mean())
    return float(np.exp(np.mean(losses)))


def judge_decoder(
    folder: Path, builds: Sequence[Path], count: int | None = None, rounds: int = ROUNDS
) -> tuple[list[float], np.ndarray]:
    """Each build's loss on `count` texts, and its seconds to the first token and for the rest."""
    texts = np.load(folder / "test.npz")["input_ids"][:count]
    prompt = texts.ravel()[:CONTEXT].tolist()

    def reply(writer: Writer, _: int) -> tuple[float, float]:
        writer.start()
        first, steps = seconds_of(writer.read, prompt), seconds_of(writer.write, [0], TIMED_STEPS)
        return first, steps * NEW_TOKENS / TIMED_STEPS

    scores = [perplexity(open_writer(build, 0), texts) for build in builds]
    seconds = in_turns([open_writer(build, 1) for build in builds], reply, rounds)
    return [score / scores[0] - 1 for score in scores], seconds


def cells(builds: Sequence[Path], losses: Sequence[float], seconds: np.ndarray) -> list[list[str]]:
    """A row for each build after the first, which is fp32. The second is the peer."""
    seconds = np.concatenate([seconds, seconds.sum(-1, keepdims=True)], axis=-1)
    speedups = np.median(seconds[0] / seconds, axis=1)
    against_peer = np.median(seconds[1] / seconds, axis=1)[:, -1]
    files = ([*build.glob("*.onnx*"), *build.glob("*.gguf")] for build in builds)
    sizes = [sum(file.stat().st_size for file in own) for own in files]
    return [
        [
            f"{losses[n]:.4f}",
            *(f"{speedup:.2f}×" for speedup in speedups[n]),
            *(f"{against_peer[n]:.2f}", f"{sizes[n] / sizes[0]:.3f}"),
        ]
        for n in range(1, len(builds))
    ]
