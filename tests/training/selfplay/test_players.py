"""The user's function as an opponent."""

import numpy as np
import pytest

from snugrl.envs.script import Script
from snugrl.system.heartbeat import Heartbeat
from snugrl.training.selfplay.players import ScriptedPlayer
from tests.errors import raises
from tests.helpers import game
from tests.training.selfplay.games import games_of, rollout


def scripted(env, function):
    spec = games_of(env, 1)[1]
    player = ScriptedPlayer(Script("The opponent my.py:rule", function, spec.players), spec, Heartbeat())
    return rollout(env, 2, 8, fixed={"random": player})


def test_a_scripted_opponent_gets_the_envs_own_form_of_its_seats_view():
    seen = []
    scripted(game("TurnBased"), lambda obs, mask: seen.append((obs, mask)) or np.argmax(mask))
    assert all(obs["action_mask"].dtype == np.int8 and (obs["action_mask"] == mask).all() for obs, mask in seen)
    assert all(mask[int(obs["view"][1]) % 4] for obs, mask in seen)
    assert len(seen) > 10

    rows, _ = scripted(game("Pennies"), lambda obs, mask: 7 if obs == 1 and len(mask) == 3 else 0)
    assert set(rows.reward[rows.last & (rows.obs["obs"] == 0)]) == {-1}


@pytest.mark.parametrize(
    ("function", "code", "named"),
    [
        (lambda obs, mask: np.argmin(mask), "illegal_action", ["allows only ["]),
        (lambda obs, mask: 1.5, "illegal_action", ["1.5", "Discrete(4)"]),
        (lambda obs, mask: None, "illegal_action", ["None"]),
        (lambda obs, mask: 1 / 0, "user_code_failed", ["my.py:rule", "test_players.py", "ZeroDivisionError"]),
        (dict, "not_callable", ["my.py:rule"]),
    ],
)
def test_a_scripted_opponents_mistakes_are_named(function, code, named):
    with raises(code, *named):
        scripted(game("TurnBased"), function)
