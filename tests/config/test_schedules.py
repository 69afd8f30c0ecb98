"""The small parsers: schedules, wrappers' arguments and times."""

import pickle
import random
from contextlib import suppress
from pathlib import Path

import pytest

from snugrl.algorithms.resolve import merge_config, resolve, validate
from snugrl.config.calls import parse_call
from snugrl.config.keys import flatten
from snugrl.config.schedules import parse_schedule
from snugrl.config.units import parse_duration
from snugrl.config.validation import parse_assignments
from tests.errors import raises


def typed(*arguments, algo="ppo"):
    return resolve(merge_config({"algo.name": algo, "env": "CartPole-v1"} | parse_assignments(arguments), None))


def mangled(rng, text):
    at = rng.randrange(len(text))
    return text[:at] + rng.choice(["", *"(),:=-.'\"e1 \n\0*[]", "nan", "9" * 400]) + text[at + rng.randrange(3) :]


def test_a_written_schedule_reads_back():
    rng = random.Random(0)
    for _ in range(300):
        steps = [0, *sorted(rng.sample(range(1, 10**6), rng.randrange(5)))]
        points = [(1000 * step, rng.uniform(-1, 1) * 10 ** rng.randrange(-8, 3)) for step in steps]
        text = rng.choice([",", " , "]).join(f"{step // 1000}k:{value!r}" for step, value in points)
        kind = rng.choice(["linear", "cosine", "steps"])
        schedule = parse_schedule(f"{kind}({text})")
        assert (schedule.kind, list(schedule.points), float(schedule)) == (kind, points, points[-1][1])


def test_written_arguments_read_back():
    rng = random.Random(0)

    def literal(depth=2):
        leaves = [rng.randrange(-9, 9), rng.random(), None, True, "a:b(c), 'd'"]
        return rng.choice([*leaves, (literal(depth - 1), 1), {"k": [literal(depth - 1)]}] if depth else leaves)

    for _ in range(300):
        arguments, keywords = tuple(literal() for _ in range(rng.randrange(3))), {"size": literal()}
        text = ", ".join([*map(repr, arguments), f"size={keywords['size']!r}"])
        assert parse_call(f"/my (1)/w.py:Wrap({text})") == ("/my (1)/w.py:Wrap", arguments, keywords)


def test_a_written_time_reads_back():
    rng = random.Random(0)
    for _ in range(300):
        parts = {unit: rng.randrange(1, 99) for unit in "dhms" if rng.random() < 0.6} or {"m": 1.5}
        seconds = sum(n * {"d": 86_400, "h": 3600, "m": 60, "s": 1}[unit] for unit, n in parts.items())
        assert parse_duration(rng.choice(["", " "]).join(f"{n}{unit}" for unit, n in parts.items())) == seconds


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_schedule, "steps(0:0.02,1M:1e-3)"), (parse_call, "a.b:C(1, size=(4, 'x'))"), (parse_duration, "1h30m")],
)
def test_mangled_text_is_read_or_raises_a_value_error(parse, text):
    rng, read = random.Random(0), 0
    for _ in range(2000):
        with suppress(ValueError):
            read += parse(mangled(rng, mangled(rng, text))) is not None
    assert 0 < read < 1500


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("algo.lr=linear(3e-4)", "linear(FIRST,LAST)"),
        ("algo.lr=linear(3e-4,0", "linear(3e-4,0)"),
        ("algo.lr=exp(1,2)", "cosine(1e-3,1e-5)"),
        ("algo.lr=linear(nan,0)", "finite"),
        ("algo.lr=linear(0,0)", "greater than 0"),
        ("algo.lr=linear(1e-3,-1)", "greater than 0"),
        ("algo.lr=steps(1,2)", "steps(0:0.02,1M:0.001)"),
        ("algo.lr=steps(5:1,9:2)", "start at 0"),
        ("algo.lr=steps(0:1,9:2,9:3)", "rise"),
        ("algo.lr=steps(" + ",".join(f"{n}:1" for n in range(65)) + ")", "64"),
        ("algo.gamma=linear(0.9,1.1)", "algo.gamma"),
        ("algo.log_std_init=linear(0,-1)", "cannot change"),
        ("algo.epochs=linear(4,1)", "whole number"),
        ("stop.time=soon", "90m"),
        ("stop.time=1h30", "1h30m"),
        ("stop.time=0", "above 0"),
        ("stop.success_rate=95", "less than or equal to 1"),
        ("stop.patience=0", "stop.patience"),
        ("eval.best_by=sucess_rate", "success_rate"),
        ("eval.video=avi", "mp4"),
        ("wrappers=[a:B(x=1,y=2)]", "quotes"),
        ('wrappers=["a:B(x=1, x=2)"]', "once"),
        ('wrappers=["a:B(**x)"]', "once"),
        ('wrappers=["a:B(1)(2)"]', "one pair"),
        ("""wrappers=["a:B(x=open('ran', 'w'))"]""", "literal"),
        ("algo.weight_decay=0.1", "algo.optimizer=adamw"),
    ],
)
def test_a_malformed_setting_is_refused_with_the_form_that_works(argument, named):
    with raises("invalid_setting", named):
        typed(argument)
    assert not Path("ran").exists()


def test_a_schedule_survives_being_stored_and_takes_the_place_of_the_presets_decay():
    assert typed().algo.lr_decay_to == 0.05
    settings = typed("algo.lr=cosine(1e-3,1e-5)", "algo.entropy_coef=steps(0:0.02,1M:0.001)")
    assert settings.algo.lr_decay_to == 1
    assert settings.as_dict()["algo"]["entropy_coef"] == "steps(0:0.02,1M:0.001)"
    assert validate(flatten(settings.as_dict())) == pickle.loads(pickle.dumps(settings)) == settings
    assert typed("algo.lr=cosine(2e-3,1e-5)").algo.lr != settings.algo.lr


def test_a_stop_rule_brings_evaluations_or_is_refused_without_them():
    assert typed("stop.patience=3", "steps=5k").eval.every == 500
    assert typed("stop.time=90m").eval.every is None
    with raises("invalid_setting", "eval.episodes"):
        typed("stop.eval_return=0", "eval.episodes=0")
