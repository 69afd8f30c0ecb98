"""The numbers and the text in each format of a report."""

import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure

from snugrl.cli.main import run as command
from snugrl.experiments.reporting import report
from tests.errors import raises
from tests.helpers import HERE
from tests.runs.report.folders import csv_rows, rows_of, write_run, write_seed, write_sweep, written

STORED = HERE / "stored" / "format-2"
# The last values have an IQM of -3 and a mean of -22. The standard error is sqrt(7,610 / 20), and t is 2.776445.
FIVE = rows_of([0, -1], [0, -2], [0, -3], [0, -4], [0, -100])
RADIUS = 54.15847


def five_seeds():
    return write_run("five", FIVE, {"seeds": 5})


def svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_the_csv_has_the_interquartile_mean_and_its_interval():
    first, last = csv_rows(five_seeds())
    assert list(first) == ["label", "metric", "step", "iqm", "low", "high", "stopped", "seeds"]
    assert list(first.values()) == ["five", "episode_return", "100", "0.0", "0.0", "0.0", "0", "5"]
    assert last["iqm"] == "-3.0"
    assert float(last["low"]) == pytest.approx(-3 - RADIUS)
    assert float(last["high"]) == pytest.approx(-3 + RADIUS)


def test_the_figure_draws_the_interquartile_mean_and_its_interval(monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    written("out.svg", five_seeds())
    (axes,) = drawn[0].axes
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert axes.lines[0].get_xydata().tolist() == [[100, 0], [200, -3]]
    assert [band.min(), band.max()] == pytest.approx([-3 - RADIUS, -3 + RADIUS])
    assert [text.get_text() for text in drawn[0].legends[0].texts] == ["five (5 seeds)"]


def test_the_table_has_final_scores_and_agrees_with_the_summary():
    assert r"five & 5 & $-3.0$ $[-57.2, 51.2]$ \\" in written("out.tex", five_seeds())
    assert r"ppo & 2 & $38.8$ $[-332.9, 410.4]$ \\" in written("out.tex", STORED / "ppo")


def test_a_final_score_is_not_averaged_with_earlier_rows():
    assert r"long & 1 & $1199.0$ \\" in written("out.tex", write_run("long", rows_of(range(1200))))


def test_the_table_says_what_a_score_lacks():
    write_run("a", rows_of([0.5], [], metric="success_rate"), {"seeds": 2}, status="failed")
    write_run("b", rows_of([7], metric="eval_return"), eval_cut=1)
    table = written("out.tex", "a", "b", metrics=["success_rate", "eval_return"])
    assert r"run & seeds & success\_rate & eval\_return \\" in table
    assert r"a (unfinished) & 2 & $0.500$ ($n=1$) & -- \\" in table
    assert r"b (evaluation cut short) & 1 & -- & $7.00$ \\" in table


def test_rows_without_the_metric_are_skipped_and_seeds_are_interpolated():
    rows = [*rows_of([1, 2, 3], [3, None, 9], metric="info/x"), {"seed": 0, "step": 400}]
    points = csv_rows(write_run("run", rows, {"seeds": 2}), metrics=["info/x"])
    assert [(row["step"], row["iqm"]) for row in points] == [("100", "2.0"), ("200", "4.0"), ("300", "6.0")]


def test_a_curve_ends_where_an_unfinished_seed_does():
    run = write_run("run", rows_of([1, 2, 3, 4], [1, 2]), {"seeds": 2, "steps": 400}, status="interrupted")
    assert [row["step"] for row in csv_rows(run)] == ["100", "200"]


def test_a_seed_that_a_stop_rule_ended_keeps_its_last_value_while_others_train():
    run = write_run("run", rows_of([1, 8], [1, 2, 4, 6]), {"seeds": 2, "steps": 900}, stopped_by="eval_return")
    points = csv_rows(run)
    assert [float(row["iqm"]) for row in points] == [1, 5, 6, 7]
    assert [int(row["stopped"]) for row in points] == [0, 0, 1, 1]
    assert "run (2 seeds, stopped early)" in svg_texts(written("out.svg", run))


def test_curves_are_of_evaluations_by_default_if_every_run_has_several():
    write_run("often", rows_of([1, 2]) + rows_of([3, 4], metric="eval_return"))
    assert {row["metric"] for row in csv_rows("often")} == {"eval_return"}
    assert {row["metric"] for row in csv_rows("often", STORED / "ppo")} == {"episode_return"}


def test_a_label_that_is_a_formula_stays_text_in_the_csv():
    (row,) = csv_rows(write_run('=SUM(1,"2")', rows_of([-1.5], metric="@x")), metrics=["@x"])
    assert list(row.values()) == ['\'=SUM(1,"2")', "'@x", "100", "-1.5", "", "", "0", "1"]


def test_a_label_stays_text_in_latex():
    table = written("out.tex", write_run("[a]_b & 5% $x^2$ #{\\bye}~<--\n", rows_of([1])))
    assert (
        r"{[}a]\_b \& 5\% \$x\textasciicircum{}2\$ \#\{\textbackslash{}bye\}\textasciitilde{}\textless{}-{}-"
        r"\textbackslash{}n & 1 & $1.00$ \\"
    ) in table


def test_a_label_stays_text_in_a_figure():
    run = write_run(r"_a $\nope$ <b>", rows_of([1], metric="$x$"))
    texts = svg_texts(written("out.svg", run, metrics=["$x$"]))
    assert r"_a $\nope$ <b> (1 seed)" in texts
    assert "$x$" in texts


@pytest.mark.parametrize("suffix", ["html", "csv", "tex", "svg"])
def test_no_format_shows_a_secret(suffix):
    write_sweep("grid", [{"env_args.api_key": f"hunter2-{n}"} for n in range(2)], [1, 2])
    write_seed("with-hunter2", 0, [1, 2], {"env_args.token": "hunter2"})
    text = written(f"out.{suffix}", "grid", "with-hunter2")
    assert "hunter2" not in text
    assert "with-" in text


@pytest.mark.parametrize(("name", "start"), [("out.PNG", b"\x89PNG"), ("out.pdf", b"%PDF")])
def test_a_figure_has_the_format_of_its_suffix(name, start, capsys):
    assert command(["report", str(STORED / "sweep"), "--out", name, "--metric", "entropy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["report"] == name
    assert Path(name).read_bytes().startswith(start)
    assert b"/Type3" not in Path(name).read_bytes()


def test_the_page_opens_with_the_leading_curves_and_memory_comes_after():
    def captions(*paths, metrics=()):
        return re.findall("<figcaption>(.*)</figcaption>", written("out.html", *paths, metrics=metrics))

    names = [
        "loss",
        "eval_info/x",
        "info/level",
        "success_rate",
        "episode_success_rate",
        "eval_return",
        "episode_return",
    ]
    write_run("run", [row for name in names for row in rows_of([0, 1], metric=name)])
    assert captions("run") == names[::-1]
    assert captions(STORED / "ppo", metrics=["entropy"]) == ["entropy", "memory, MiB", "time"]
    assert captions(STORED / "ppo", "run", metrics=["loss"]) == ["loss", "memory, MiB", "time"]


@pytest.mark.parametrize(
    ("name", "metrics", "code", "named"),
    [
        *(
            (f"out.{each}", ["entropy", "los"], "no_such_metric", "value_loss")
            for each in ("html", "csv", "tex", "png")
        ),
        ("out.xlsx", [], "bad_output_file", ".csv"),
        ("nowhere/out.csv", [], "bad_output_file", "nowhere"),
        (".", [], "bad_output_file", "folder"),
    ],
)
def test_a_refused_report_writes_nothing(name, metrics, code, named):
    with raises(code, named):
        report([STORED / "ppo"], Path(name), metrics)
    assert not list(Path().iterdir())


def test_a_figure_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with raises("missing_extra", "plots"):
        report([STORED / "ppo"], Path("out.pdf"))


def test_only_a_figure_imports_matplotlib_and_nothing_imports_pyplot_or_jax():
    script = (
        "import sys; from snugrl.cli.main import run\n"
        "for out, absent in ('a.html', 'matplotlib'), ('a.csv', 'matplotlib'), ('a.svg', 'matplotlib.pyplot'):\n"
        "    assert run(['report', sys.argv[1], '--out', out]) == 0 and not {absent, 'jax'} & set(sys.modules), out"
    )
    subprocess.run([sys.executable, "-c", script, STORED / "ppo"], check=True)


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("name", ["out.html", "out.csv"])
def test_the_memory_of_a_report_does_not_grow_with_the_rows_of_metrics(name):
    peaks = []
    for count in (5, 1000, 10_000):
        run = write_run(str(count), rows_of(range(count), range(count)), {"seeds": 2})
        tracemalloc.start()
        report([run], Path(name))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**18
