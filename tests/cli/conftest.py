import json
from typing import NamedTuple

import pytest

from jaxcond.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `jaxcond` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
