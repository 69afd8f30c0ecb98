"""Runs the manual's `sh` and `python` blocks, each page's in order, with every budget cut to a fiftieth.

A block with `title="FILE"` is saved as that file. A line `<!-- test: MODE, since REASON -->` above a block changes how
it runs: `settings only` resolves the settings of its `train` commands, `offline` runs it where there is only loopback,
and `skip` leaves it out.
"""

import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

import snugrl
from snugrl.algorithms.resolve import merge_config, resolve
from snugrl.cli.main import run
from snugrl.config.units import parse_count
from snugrl.config.validation import parse_assignments
from tests.helpers import EXAMPLES, OFFLINE

ROOT = EXAMPLES.parent
BLOCK = re.compile(r'^(?:<!-- test: (.*), since .* -->\n)?```(\w*)(?: title="(.*)")?\n((?s:.*?))^```$', re.MULTILINE)
BUDGET = re.compile(r"(\bsteps=|checkpoint_every=|--from |--episodes |\.learn\()(\d[\d_]*[kM]?)")
DEFAULT_STEPS = 1000


class Block(NamedTuple):
    mode: str
    language: str
    title: str
    code: str


def blocks_of(page):
    return [Block(*groups) for groups in BLOCK.findall((ROOT / page).read_text())]


PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md"))]


def pages_with(*modes):
    def has_one(page):
        return any(block.mode in modes and block.language in ("sh", "python") for block in blocks_of(page))

    return list(filter(has_one, PAGES))


def shortened(code):
    return BUDGET.sub(lambda match: f"{match[1]}{max(1, parse_count(match[2]) // 50)}", code)


def commands_in(code):
    return [words for line in code.splitlines() if (words := shlex.split(line, comments=True))]


def run_process(words, *, offline=False):
    program = {"python": [sys.executable], "snugrl": [sys.executable, "-m", "snugrl"]}[words[0]]
    if offline:
        if subprocess.run([OFFLINE, "true"], capture_output=True).returncode:
            pytest.skip("needs unprivileged user namespaces and ip, for a loopback-only network")
        program.insert(0, OFFLINE)
    done = subprocess.run([*program, *words[1:]], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"{shlex.join(words)}\n{done.stderr}"


def run_command(words, *, offline):
    """In this process where it can be, so that JAX is imported once."""
    if offline or words[0] != "snugrl":
        run_process(words, offline=offline)
        return
    if words[1] == "train" and not any(word.startswith("steps=") for word in words):
        words = [*words, f"steps={DEFAULT_STEPS}"]
    if words[1] in ("train", "plan", "resume", "eval", "check"):
        words = [*words, "supervise=false"]
    assert run(words[1:]) == 0, shlex.join(words)


def save_files(page):
    shutil.copytree(EXAMPLES, "examples")
    for block in blocks_of(page):
        if block.title:
            Path(block.title).write_text(block.code)


@pytest.fixture
def as_a_script(monkeypatch, rank_promotion):
    """This process as a user's script has it, except that it also does the training."""
    monkeypatch.syspath_prepend(Path.cwd())
    for name in ("train", "plan", "resume"):
        monkeypatch.setattr(snugrl, name, partial(getattr(snugrl, name), supervise=False))
    for name in ("stdout", "stderr"):  # Importing JaxMARL replaces them.
        monkeypatch.setattr(sys, name, getattr(sys, name))


@pytest.mark.slow
@pytest.mark.usefixtures("as_a_script")
@pytest.mark.parametrize("page", pages_with("", "offline"))
@pytest.mark.every_case
def test_the_examples_of_a_page_run(page):
    save_files(page)
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.title or block.mode not in ("", "offline"):
            continue
        code, offline = shortened(block.code), block.mode == "offline"
        if block.language == "sh":
            for words in commands_in(code):
                run_command(words, offline=offline)
        elif block.language == "python" and offline:
            run_process(["python", "-c", code], offline=True)
        elif block.language == "python":
            exec(compile(code, page, "exec"), namespace)


@pytest.mark.parametrize("page", pages_with("settings only"))
def test_the_long_commands_of_a_page_have_valid_settings(page):
    save_files(page)
    code = "".join(block.code for block in blocks_of(page) if block.mode == "settings only")
    commands = [words[2:] for words in commands_in(code) if words[:2] == ["snugrl", "train"]]
    assert commands
    for words in commands:
        config = Path(words[words.index("--config") + 1]) if "--config" in words else None
        named = {} if config else {"algo.name": words[0].replace("auto", "ppo"), "env": words[1]}
        resolve(merge_config(named | parse_assignments([word for word in words if "=" in word]), config))


def test_every_block_has_a_known_language_and_mode():
    text = "".join((ROOT / page).read_text() for page in PAGES)
    blocks = [block for page in PAGES for block in blocks_of(page)]
    assert {block.language for block in blocks} <= {"sh", "python", "yaml", "text"}
    assert {block.mode for block in blocks} <= {"", "offline", "settings only", "skip"}
    assert len(re.findall(r"(?m)^<!-- test:", text)) == sum(bool(block.mode) for block in blocks)
