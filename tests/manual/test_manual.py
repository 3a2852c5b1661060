"""The manual, held to the code."""

import re
from argparse import _SubParsersAction
from collections import defaultdict

import pytest

from phalanx_launcher.cli import main
from phalanx_launcher.config import flags
from phalanx_train.compat import torchrun
from phalanx_train.engine import settings
from phalanx_train.store.credentials import CONF_KEYS
from tests.harness.machine import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = ROOT / "phalanx_train", ROOT / "launcher/phalanx_launcher"
REFERENCE = (ROOT / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^## `(.+?)`\n(.*?)(?=^#|\Z)", REFERENCE, re.MULTILINE | re.DOTALL))


def documented(command):
    """The default that the command's table gives, by flag."""
    rows = (re.split(r"(?<!\\)\|", row) for row in SECTIONS[command].splitlines() if row.startswith("| `"))
    return {flag: cells[2] for cells in rows for flag in re.findall(r"--[a-z-]+", cells[1])}


def defaults(parser):
    long_names = (
        ([name for name in action.option_strings if name.startswith("--")], action) for action in parser._actions
    )
    return {names[0]: action.default for names, action in long_names if names and names != ["--help"]}


def leaves(parser):
    below = [
        each for action in parser._actions if isinstance(action, _SubParsersAction) for each in action.choices.values()
    ]
    return [leaf for each in below for leaf in leaves(each)] or [parser]


def test_the_reference_has_every_flag_of_every_command_with_its_default():
    commands = defaultdict(list)
    for parser in (flags._parser(), *leaves(main._parser())):
        commands["phalanx sim" if parser.prog.startswith("phalanx sim") else parser.prog] += defaults(parser).items()
    assert commands.keys() == SECTIONS.keys()
    for command, real in commands.items():
        table = documented(command)
        elsewhere = defaults(torchrun.parser()).keys() - table.keys() if command == "phalanx-run" else set()
        assert table.keys() == dict(real).keys() - elsewhere, command
        for flag, default in real:
            if flag in table and re.fullmatch(r"[0-9.]+", str(default)):
                assert float(default) in map(float, re.findall(r"\d+(?:\.\d+)?", table[flag])), (command, flag)


def test_the_reference_has_every_variable():
    source = "".join(path.read_text() for package in PACKAGES for path in package.rglob("*.py"))
    name = r"PHALANX_[A-Z_]*[A-Z]\b"
    assert set(re.findall(name, REFERENCE)) == set(re.findall(name, source))


def test_the_manual_has_every_key_of_rdzv_conf():
    text = REFERENCE + (ROOT / "docs/running.md").read_text()
    assert [key for key in (*settings._OPTIONS, *CONF_KEYS) if f"`{key}`" not in text] == []


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_pages_that_code_and_manifests_name_are_there():
    folders = [*PACKAGES, *(ROOT / name for name in ("benchmarks", "examples", "k8s", "specs", "tests"))]
    suffixes = {".py", ".sbatch", ".tla", ".yaml"}
    files = [path for folder in folders for path in folder.rglob("*") if path.suffix in suffixes]
    named = [(path, page) for path in files for page in re.findall(rb"\bdocs/\w+\.md", path.read_bytes())]
    assert named
    assert [(path, page) for path, page in named if not (ROOT / page.decode()).exists()] == []


def test_the_map_of_the_code_names_what_is_there():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs/development.md").read_text())
    assert [path for path in paths if not any((base / path).exists() for base in (ROOT, *PACKAGES))] == []
