"""`snugrl play`."""

import io
import json
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from snugrl.cli.main import run as command
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.experiments.play.views import move_name, observation_text, position_text
from tests.helpers import HERE, agent_here, contents, finish, game, settings_of, start
from tests.stored.keys import require_released_keys

STORED = HERE / "stored" / "format-2"
KUHN = STORED / "selfplay"


@pytest.fixture
def play(monkeypatch, capfd):
    """Gives what `--json` prints, and what the person sees. There is no screen."""
    monkeypatch.setattr("sys.platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)

    def played(*arguments, typed=""):
        capfd.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        command(["play", *map(str, arguments), "--json"])
        out, err = capfd.readouterr()
        return json.loads(out), err

    return played


def saved(env, **settings):
    with agent_here("ppo", env, **settings) as agent:
        agent.learn(4)
        agent.save("run")
    return "run"


def shown(name):
    return f"{Path(__file__).with_name('shown_envs.py')}:{name}"


def test_it_shows_the_window_if_there_is_a_screen_and_else_the_text(play, monkeypatch):
    run = saved(shown("Corridor"))
    before = contents(run)
    result, seen = play(run)
    require_released_keys("play", result)
    assert result["returns"] == [3, 3, 3]
    assert re.findall(r"(?:text|window) \d", seen) == ["text 0", "text 1", "text 2", "text 3"] * 3
    monkeypatch.setenv("DISPLAY", "unused")
    assert re.findall(r"(?:text|window) \d", play(run, "--episodes", 1)[1]) == ["window 1", "window 2", "window 3"]
    assert contents(run) == before


def test_an_episode_is_cut_at_the_step_limit_of_an_evaluation(play):
    result, seen = play(saved(shown("Corridor"), eval={"max_steps": 2}), "--episodes", 1)
    assert result["returns"] == [2]
    assert "cut short" in seen


@pytest.mark.parametrize(
    ("name", "arguments", "code", "named"),
    [
        ("Corridor", {"modes": []}, "nothing_to_show", "eval run --video"),
        ("Corridor", {"modes": ["human"]}, "nothing_to_show", "no screen"),
        ("Corridor", {"deaf": True}, "nothing_to_show", "self.render_mode"),
        ("without_arguments", {}, "nothing_to_show", 'render_mode="ansi"'),
        ("Corridor", {"text": False}, "render_failed", "NoneType"),
    ],
)
def test_an_env_that_cannot_be_shown_is_refused(name, arguments, code, named, play):
    result, _ = play(saved(shown(name), env_args=arguments))
    assert result["code"] == code
    assert named in result["error"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([STORED / "r2d2"], "nothing_to_show"),
        (["nowhere"], "not_a_run"),
        ([KUHN, "--seed", 5], "no_such_seed"),
        ([KUHN, "--step", 7], "no_such_checkpoint"),
        ([KUHN, "--episodes", 0], "invalid_usage"),
    ],
)
def test_a_jax_env_and_bad_arguments_are_refused(arguments, code, play):
    assert play(*arguments)[0]["code"] == code


def test_another_users_code_runs_only_with_trust(play, monkeypatch, tmp_path):
    run = saved(shown("Corridor"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "colleague"))
    assert play(run)[0]["code"] == "untrusted_code"
    assert play(run, "--trust-code")[0]["status"] == "finished"


def test_a_person_takes_each_seat_in_turn_and_sees_only_that_seats_observation(play):
    run = saved(game("TurnBased"))
    result, seen = play(run, "--episodes", 3, typed="0\n1\n1\n2\n0\n3\n")
    assert result["returns"] == [21, 210, 2100]
    assert re.findall(r"view: \[(\d)\. (\d)\.", seen) == list(zip("000112", "015243", strict=True))
    assert re.findall("Legal moves: (.*)", seen) == list("011203")
    assert re.findall("You (win|lose)", seen) == ["lose", "lose", "win"]


def test_bad_input_is_asked_for_again_and_a_move_may_be_named(play):
    result, seen = play(KUHN, "--episodes", 1, typed="\n2\n-1\n0.0\nfold\n BET \n")
    assert seen.count("not a legal move") == 5
    assert re.search(r"(?m)^[012]b[bp]$", seen)
    assert len(result["returns"]) == 1


@pytest.mark.parametrize("ending", ["", "q\n1\n", "quit\n1\n"])
def test_leaving_keeps_the_games_that_were_played(ending, play):
    result, _ = play(KUHN, typed=f"1\n{ending}")
    assert result["status"] == "finished"
    assert len(result["returns"]) == 1


@pytest.mark.slow
def test_ctrl_c_at_the_prompt_ends_it_without_a_traceback():
    process = start("play", KUHN, stdin=subprocess.PIPE)
    next(line for line in process.stdout if line.startswith("Legal moves"))
    process.send_signal(signal.SIGINT)
    process.wait(60)
    done = finish(process)
    assert done.code == 130
    assert "Traceback" not in done.err


@pytest.mark.slow
def test_moves_are_numbered_as_the_seats_own_action_space_numbers_them(play):
    result, seen = play(saved(game("Pennies")), "--episodes", 2, typed="1\n7\n")
    assert re.findall("Legal moves: (.*)", seen) == ["0  1", "5  6  7"]
    assert result["returns"][1] == 1


@pytest.mark.slow
def test_a_game_with_continuous_moves_is_refused(play):
    assert play(saved(shown("Bids")))[0]["code"] == "not_playable"


def dealt(env):
    built = build_env(settings_of("ppo", env), UserCode(), 0)
    return built, built.reset(1)[0]


def test_an_openspiel_seat_is_shown_its_own_card_alone():
    kuhn, _ = dealt("openspiel/kuhn_poker")
    for seat, card in enumerate(kuhn._state.history()):
        kuhn.seat = seat
        assert position_text(kuhn) == str(card)


def test_an_rlcard_seat_is_shown_its_own_card_alone():
    leduc, turn = dealt("rlcard/leduc-holdem")
    cards = [player.hand.get_index() for player in leduc._env.game.players]
    for seat, card in enumerate(cards):
        leduc.seat = seat
        assert re.findall(r"\b[SH][JQK]\b", position_text(leduc)) == [card]
    assert [move_name(leduc, move) for move in turn.legal_actions] == ["call", "raise", "fold"]


def test_boards_and_one_hot_observations_are_readable():
    board = np.zeros((2, 3, 2))
    board[0, 1, 0] = board[1, 2, 1] = 1
    assert observation_text({"obs": board}).splitlines()[1:] == [". 0 .", ". . 1"]
    assert observation_text({"obs": [0, 1, 0, 1, *[0] * 20]}) == "obs: 1 at 1 3"
