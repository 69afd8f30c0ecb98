"""How a finished run is scored. Each measure takes the run's folder and its env's name."""

import itertools
import sys
from pathlib import Path

import snugrl
from snugrl.algorithms.build import build_algorithm
from snugrl.algorithms.policies.groups import policy_groups, sides_of
from snugrl.config.references import UserCode
from snugrl.config.validation import with_changes
from snugrl.envs.evaluation_env import EvalEnv
from snugrl.envs.factory import build_env
from snugrl.runs.folder import RunFolder
from snugrl.runs.stored_policies import read_spec
from snugrl.runs.stored_weights import weight_shapes
from snugrl.seeding import held_out_seed
from snugrl.training.evaluation import Evaluator
from snugrl.training.selfplay.lineups import Lineups, network_entrant, random_entrant

GAMES = 1000
RETURN, WINS, EXPLOITABILITY = "return", "% of wins", "exploitability"
WINS_IN_EACH_SEAT, PAYOFF = "% of wins in its worse seat", "payoff, at the low end of its 95% interval"
LEAD_OVER_RANDOM = "least lead of a side over random play, in standard errors"


def exploitability(run: Path, env: str) -> float:
    """OpenSpiel's own, of a table filled from `policy.probabilities`."""
    import pyspiel
    from open_spiel.python.algorithms.exploitability import exploitability
    from open_spiel.python.policy import TabularPolicy

    game = pyspiel.load_game(env.removeprefix("openspiel/"))
    table, policy = TabularPolicy(game), snugrl.load(run)
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        row[:] = policy.probabilities(state.information_state_tensor(), state.legal_actions_mask())
    return exploitability(game, table)


def wins_in_worse_seat(run: Path, _: str) -> float:
    return 100 * min(seat["win_rate"] for seat in snugrl.evaluate(run, episodes=GAMES)["seats"])


def lead_over_random(run: Path, _: str) -> float:
    """Each side's final policy and random play both meet a random opponent, and the other side's first checkpoint."""
    folder = RunFolder(run)
    settings, first = folder.read_settings(), folder.checkpoints(folder.read_settings().seed).newest_first()[-1].step
    spec, code, leads = read_spec(folder), UserCode(), []
    env, algorithm = build_env(settings, code, 0), build_algorithm(settings, spec, code)
    evaluator = Evaluator(
        with_changes(settings, {"eval.episodes": GAMES}), EvalEnv(spec, env), algorithm, weight_shapes(algorithm, spec)
    )
    sides = sides_of(policy_groups(settings, spec), spec.team)
    lineups = Lineups(evaluator, evaluator.jax_envs, held_out_seed(settings.seed), lambda: False, sides)
    final, early = (network_entrant(evaluator.actor, snugrl.load(run, step=step)._parts[1]) for step in (None, first))
    random = random_entrant(spec, 0)
    for side, (name, opponent) in itertools.product(sides, {"random": random, f"step {first}": early}.items()):
        ours, chance = (lineups.returns(side, player, opponent) for player in (final, random))
        leads.append((ours - chance).mean() / (ours - chance).std(ddof=1) * GAMES**0.5)
        print(f"{side} against {name}: {ours.mean():.3g}, where random play has {chance.mean():.3g}", file=sys.stderr)
    return float(min(leads))


MEASURES = {
    LEAD_OVER_RANDOM: lead_over_random,
    RETURN: lambda run, _: snugrl.Run(run).summary["eval_return"],
    WINS: lambda run, _: 100 * snugrl.Run(run).summary["win_rate"],
    EXPLOITABILITY: exploitability,
    WINS_IN_EACH_SEAT: wins_in_worse_seat,
    PAYOFF: lambda run, _: snugrl.evaluate(run, episodes=GAMES)["return_interval"][0],
}


def reaches(score: float, mark: float, measure: str) -> bool:
    return {EXPLOITABILITY: score <= mark, PAYOFF: score > mark}.get(measure, score >= mark)
