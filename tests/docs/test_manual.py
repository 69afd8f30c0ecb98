"""What the manual must agree with. `make docs` checks its links."""

import re
import runpy

from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import ALL_KEYS
from snugrl.config.policies import PolicySettings
from snugrl.config.unknown_keys import unknown_keys_error
from tests.helpers import HERE

DOCS = HERE.parent / "docs"


def test_every_algorithm_has_a_page():
    assert {page.stem for page in (DOCS / "algorithms").glob("*.md")} == {"index", *ALGORITHMS}


def test_every_setting_is_in_a_table():
    tables = runpy.run_path(str(DOCS / "hooks" / "tables.py"))["TABLES"]
    pages = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    calls = re.findall(r"(?m)^{{ (settings|hyperparameters)(.*) }}$", pages)
    text = "\n".join(tables[name](*arguments.split()) for name, arguments in calls)
    of_a_policy = {f"policies.NAME.{name}" for name in PolicySettings.model_fields}
    assert set(re.findall(r"(?m)^\| `([\w.]+)` \|", text)) == ALL_KEYS | of_a_policy


def test_each_other_librarys_name_for_a_setting_is_answered_with_ours():
    table = (DOCS / "migrating.md").read_text().partition("## Where the units")[0]
    lines = [re.findall(r"`([\w.]+)`", line) for line in table.splitlines() if line.startswith("| `")]
    assert len(lines) > 20
    for ours, *theirs in lines:
        assert ours in ALL_KEYS
        answers = [str(unknown_keys_error({name: 1}, ALL_KEYS, (), "ppo")) for name in theirs]
        assert [each for each in answers if not re.search(rf"(it is|Did you mean) {ours}\b", each)] == []
