"""Times verified plans whole, against fp32 and each other, and keeps the best."""

from collections.abc import Sequence

import numpy as np

from narrowcast.measure.runner import Files
from narrowcast.pipeline.prepare import Study
from narrowcast.runtime.timing import Run, interleave, median_floor
from narrowcast.search.loop import CLOSE, Candidate

_MOST_FINALISTS = 3
_MOST_LOADED_BYTES = 2**30
_SHARE_OF_JOB = 0.04
_LEAST_SECONDS, _MOST_SECONDS = 0.1, 20.0
LEAST_GAIN = 1.02


def choose_finalist(study: Study, passed: Sequence[Candidate]) -> Candidate | None:
    """None if no plan improves the objective. `passed` has the best prediction first."""
    objective = study.spec.objective
    finalists = list(passed[:1])
    if objective == "latency":
        for other in passed[1:_MOST_FINALISTS]:
            close = other.solution.cost.seconds < CLOSE * passed[0].solution.cost.seconds
            if close and sum(each.size for each in [*finalists, other]) < _MOST_LOADED_BYTES:
                finalists.append(other)
    if not finalists:
        return None
    if study.runtime.emulated:
        best = finalists[0]
    else:
        _time(study, finalists)
        best = max(finalists, key=lambda candidate: candidate.speedup or 0)
    if objective == "size":
        return best if best.size * LEAST_GAIN < study.original.size else None
    if objective == "coverage":
        return best if any(choice.recipe.computes_low for choice in best.solution.choices) else None
    return best if study.runtime.emulated or best.is_faster else None


def _time(study: Study, finalists: Sequence[Candidate]) -> None:
    study.clock.advance(1, "timing the finalists")
    batches = [(stratum.share, study.typical_batch(stratum)) for stratum in study.strata]

    def runs(files: Files) -> list[tuple[float, Run]]:
        runner = files.open(study.runtime.for_timing)
        return [(share, runner.bind(batch)) for share, batch in batches]

    contenders = [runs(files) for files in (study.original, *(each.files for each in finalists))]
    seconds = min(max(_SHARE_OF_JOB * study.clock.elapsed, _LEAST_SECONDS), _MOST_SECONDS)
    fp32, *columns = interleave(contenders, seconds=seconds).T
    for candidate, times in zip(finalists, columns, strict=True):
        candidate.speedup = float(np.median(fp32 / times))
        candidate.is_faster = candidate.speedup > LEAST_GAIN and median_floor(fp32 / times) > 1
        milliseconds = 1000 * float(np.median(fp32)) / candidate.speedup
        candidate.trial = candidate.trial.model_copy(update={"latency_ms": milliseconds})
        study.job.on_trial(candidate.trial)
