"""List the goals that a job can aim for. To add one, add a file here and an entry below."""

from narrowcast.goals.accuracy import ACCURACY
from narrowcast.goals.base import Goal
from narrowcast.goals.coverage import COVERAGE
from narrowcast.goals.latency import LATENCY
from narrowcast.goals.size import SIZE

GOALS: dict[str, Goal] = {goal.name: goal for goal in (LATENCY, SIZE, COVERAGE, ACCURACY)}
