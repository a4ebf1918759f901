"""The tutorial's commands on the bundled data print what it shows, apart from the figures."""

import doctest
import re
from pathlib import Path

import pytest

from tests.cli.test_cli import rawa  # noqa: F401
from tests.test_docs import ROOT, get_examples

PAGE = ROOT / "docs" / "tutorial.md"


def mask_figures(text):
    """Its lines, less the numbers and the chosen settings, which rounding can change."""
    masked = re.sub(r"(?<==)\w+|[\d.,]*\d", "#", text)
    return [re.sub(r"#+", "#", " ".join(line.split())) for line in masked.splitlines()]


@pytest.mark.slow
def test_the_part_with_a_table(rawa, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    part = PAGE.read_text("utf-8").split("\n## ")[1]
    exec(get_examples(PAGE)[0], {})
    assert Path("known.csv").read_text().startswith(re.findall(r"(?s)```text\n(.*?)```", part)[0])
    commands = re.findall(r"(?s)```console\n\$ rawa (.*?)\n(.*?)```", part)
    assert len(commands) > 3
    for command, shown in commands:
        status, out, err = rawa(command)
        assert (status, set(mask_figures(shown)) - {"...", *mask_figures(out + err)}) == (0, set())
    (session,) = re.findall(r"(?s)```pycon\n(.*?)```", part)
    test = doctest.DocTestParser().get_doctest(session, {}, PAGE.name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0
