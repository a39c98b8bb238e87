"""pyproject.toml describes the package. This only refuses to build half of it."""

from pathlib import Path

from setuptools import setup

for name in ("service", "workers", "migrations"):
    if not (Path(__file__).parent / "src" / "narrowcast" / name).is_dir():
        raise SystemExit(
            f"error: src/narrowcast/{name} must be a symbolic link to a folder, but this checkout "
            "has no symbolic links. Clone again with `git clone -c core.symlinks=true` "
            "(on Windows, turn on Developer Mode first)."
        )

setup()
