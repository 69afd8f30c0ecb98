"""report.html, and videos."""

import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import imageio_ffmpeg
import pytest

import snugrl
from snugrl.cli.main import run as command
from snugrl.runs.report.text import summary_text
from snugrl.system.files import append_rows, read_json, write_json
from tests.errors import raises
from tests.helpers import HERE, agent_here, odd, train_here

HOSTILE = "<img src=x onerror=alert(1)>"


def stored_run():
    return shutil.copytree(HERE / "stored" / "format-1" / "ppo", Path("run"))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, style):
        return sum(style in attributes.get("class", "").split() for _, attributes in self.tags)


def test_a_report_stands_alone_keeps_names_as_text_and_can_be_written_at_any_time():
    run = train_here("ppo", odd("Plain"), steps=100, seeds=2, out=HOSTILE)
    page = Page(run.path / "report.html")
    assert all(words in page.text for words in (HOSTILE, run.summary["verdict"]["message"], "planned", "compiling"))
    assert not any(tag in ("img", "script", "link") or {"src", "href"} & set(own) for tag, own in page.tags)
    assert all(re.fullmatch(r"([\d.]+,[\d.]+ ?)+", own["points"]) for tag, own in page.tags if tag == "polyline")
    curves = sum(name not in ("seed", "step", "time", "episodes", "updates") for name in run.metrics[0])
    assert page.count("band") == curves
    assert page.count("faint") == 2 * curves
    assert page.count("mark") == 0

    (run.path / "summary.json").unlink()
    append_rows(
        run.path / "findings.jsonl",
        [{"kind": "crash", "source": "env", "message": HOSTILE, "restarted": True, "time": 0.1}],
    )
    assert command(["report", str(run.path), str(stored_run())]) == 0
    page = Page("report.html")
    assert "unfinished" in page.text
    assert page.count("mark") == 1
    assert "img" not in dict(page.tags)
    assert command(["report", "nowhere"]) == 2


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("name", ["play.mp4", "play.gif"])
def test_a_video_has_a_frame_for_every_state(name):
    with agent_here("ppo", "CartPole-v1") as agent:
        (seed,) = agent.evaluate(2, video=name)["seeds"]
    _, *frames = imageio_ffmpeg.read_frames(name)
    assert len(frames) == pytest.approx(sum(seed["returns"]) + 2, abs=1)
    assert len(set(frames)) > 5


def test_an_env_with_nothing_to_show_leaves_no_file():
    run = train_here("ppo", odd("Plain"), steps=30)
    for name, code, named in (("play.mp4", "nothing_to_record", "render"), ("play.txt", "bad_output_file", ".mp4")):
        with raises(code, named):
            snugrl.evaluate(run.path, video=name)
    assert not list(Path().glob("*play*"))


def test_a_saved_run_says_that_it_can_be_resumed():
    run = stored_run()
    write_json(run / "summary.json", summary := read_json(run / "summary.json") | {"status": "saved", "eval_cut": 0})
    assert command(["report", str(run)]) == 0
    assert "can be resumed" in Page(run / "report.html").text
    assert summary_text(summary).startswith(f"Saved at {summary['steps']:,} steps")
