"""`narrowcast doctor` and `narrowcast op-classes`: what can be done here."""

import json
import textwrap
from dataclasses import asdict

from narrowcast.cli.options import AsJson
from narrowcast.cli.tables import print_table
from narrowcast.files.stdout import stdout_to_stderr
from narrowcast.targets import TARGETS


def doctor(as_json: AsJson = False) -> None:
    """Say which targets run on this machine, and what is missing."""
    from narrowcast.backends.diagnosis import diagnose
    from narrowcast.runtime.machine import describe_environment

    with stdout_to_stderr():
        machine, findings = describe_environment(), list(diagnose())
    if as_json:
        targets = [asdict(f) | {"precisions": TARGETS[f.target].precisions} for f in findings]
        print(json.dumps(machine.model_dump(exclude={"gpu"}) | {"targets": targets}))
        return
    print(f"{machine.cpu}, {machine.cores} cores: {' '.join(machine.instruction_sets)}")
    print(", ".join(f"{name} {version}" for name, version in machine.versions.items()), end="\n\n")
    print_table(
        ("TARGET", "STATE", "PRECISIONS", "DETAIL"),
        (
            (
                f.target,
                f.state,
                ",".join(TARGETS[f.target].precisions),
                f.detail if f.device in (None, machine.cpu) else f"{f.device}: {f.detail}",
            )
            for f in findings
        ),
    )


def op_classes(as_json: AsJson = False) -> None:
    """List where each op type starts in half precision."""
    from narrowcast.recipes.op_classes import MEANINGS, describe_op_classes

    classes = describe_op_classes()
    if as_json:
        print(json.dumps(classes))
        return
    for name, members in classes.items():
        print(f"{name}: {MEANINGS[name]}")
        lines = members if name == "by_attribute" else textwrap.wrap(" ".join(members), 96)
        print(*(f"  {line}" for line in lines), sep="\n", end="\n\n")
