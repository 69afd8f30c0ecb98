"""The example of docs/curriculum.md, at its full budget."""

import signal
from pathlib import Path

import pytest

import snugrl
from snugrl.runs.folder import RunFolder
from snugrl.system.files import read_rows
from tests.docs.test_examples import blocks_of, commands_in, save_files
from tests.helpers import cli, finish, hashes, rows, start, wait_for

PAGE = "docs/curriculum.md"


@pytest.mark.slow
def test_it_does_the_whole_job_and_resumes_at_its_level_after_a_kill():
    save_files(PAGE)
    (code,) = (block.code for block in blocks_of(PAGE) if block.language == "sh")
    commands = [words[1:] for words in commands_in(code)]
    first, warm, scored, _ = (cli(*words, "--json").json for words in commands)
    assert [seed["stopped_by"] for seed in first["seeds"]].count("stop.success_rate") >= 3
    assert {seed["info"]["level"] for seed in first["seeds"]} == {20}
    levels = snugrl.Run("runs/curriculum").dataframe().groupby("seed")["info/level"]
    assert levels.first().median() < levels.last().min() <= levels.max().max() <= 10
    cold, warmed = (snugrl.Run(run["out"]).curve("episode_success_rate")[0]["iqm"] for run in (first, warm))
    assert cold + 0.2 < warmed
    assert scored["success_rate"] > 0.7
    assert Path("walk.pdf").read_bytes().startswith(b"%PDF")

    def has_risen():
        risen = (row["step"] for row in read_rows(folder.metrics) if row["seed"] == 0 and row["info/level"] >= 2)
        return folder.checkpoints(0).newest_manifest().get("step", 0) >= next(risen, float("inf"))

    command, folder = [word.replace("curriculum", "killed") for word in commands[0]], RunFolder(Path("runs/killed"))
    process = start(*command)
    wait_for(has_risen)
    process.kill()
    assert finish(process).code == -signal.SIGKILL
    resumed = cli(*command, "--json").json
    assert resumed["findings"] == []
    assert hashes(resumed) == hashes(first)
    assert rows("runs/killed") == rows("runs/curriculum")
