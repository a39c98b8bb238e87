"""What a job can aim for. A new goal is a file here and a line below."""

from narrowcast.goals.base import Goal
from narrowcast.goals.coverage import COVERAGE
from narrowcast.goals.latency import LATENCY
from narrowcast.goals.size import SIZE

GOALS: dict[str, Goal] = {goal.name: goal for goal in (LATENCY, SIZE, COVERAGE)}
