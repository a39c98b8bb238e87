import sys

import pytest

from narrowcast.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path`, and gives its output, or its errors if it must fail."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["narrowcast", *arguments.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        assert exit_info.value.code == code, err
        return err if code else out

    return run
