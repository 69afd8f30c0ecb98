"""report.html, and videos."""

import re
from html.parser import HTMLParser
from pathlib import Path

import imageio_ffmpeg
import pytest

import snugrl
from snugrl.cli.main import run as command
from snugrl.files import append_rows
from snugrl.report.charts import Line, chart
from tests.helpers import odd, train_here

HOSTILE = "<img src=x onerror=alert(1)>"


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
    curves = sum(name not in ("seed", "step", "time", "episodes", "updates") for name in run.metrics[0])
    assert (page.count("band"), page.count("faint"), page.count("mark")) == (curves, 2 * curves, 0)

    (run.path / "summary.json").unlink()
    append_rows(
        run.path / "findings.jsonl",
        [{"kind": "crash", "source": "env", "message": HOSTILE, "restarted": True, "time": 0.1}],
    )
    other = train_here("ppo", odd("Plain"), steps=50, out="other")
    assert command(["report", str(run.path), str(other.path)]) == 0
    page = Page("report.html")
    assert ("unfinished" in page.text, page.count("mark"), "img" in dict(page.tags)) == (True, 1, False)
    assert command(["report", "nowhere"]) == 2


def test_a_chart_puts_its_points_and_ticks_where_they_belong():
    drawn = chart("", "", [Line([(0, -1), (5000, 0), (10_000, 3)], 0)])
    left, top, right, bottom = drawn["box"]
    points = [tuple(map(float, point.split(","))) for point in drawn["lines"][0]["points"].split()]
    assert points[1:] == [(left, bottom), ((left + right) / 2, bottom - (bottom - top) / 4), (right, top)]
    assert (drawn["x_ticks"][-1], drawn["y_ticks"][1]) == ((right, "10k"), (points[2][1], "0"))
    assert chart("", "", [Line([(7, 1e-9)], 0)])["y_ticks"]


@pytest.mark.parametrize("name", ["play.mp4", "play.gif"])
def test_a_video_has_a_frame_for_every_state(name):
    run = train_here("ppo", "CartPole-v1", steps=30)
    (seed,) = snugrl.evaluate(run.path, episodes=2, video=name)["seeds"]
    _, *frames = imageio_ffmpeg.read_frames(name)
    assert (len(frames), len(set(frames)) > 5) == (pytest.approx(sum(seed["returns"]) + 2, abs=1), True)


def test_an_env_with_nothing_to_show_leaves_no_file():
    run = train_here("ppo", odd("Plain"), steps=30)
    for name, message in (("play.mp4", "nothing to record"), ("play.txt", re.escape("ends in .mp4"))):
        with pytest.raises(snugrl.InputError, match=message):
            snugrl.evaluate(run.path, video=name)
    assert not list(Path().glob("*play*"))
