"""Plays a stored policy on one env, an episode at a time: alone while a person watches, or against that person."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from snugrl.algorithms.build import build_algorithm
from snugrl.algorithms.common import counters as count
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.evaluation_env import EvalEnv
from snugrl.envs.host_env import HostEnv
from snugrl.envs.host_game import HostGame
from snugrl.envs.vector.base import VectorEnv, step_envs
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.native import vector_env_over
from snugrl.experiments.play.human import HumanPlayer
from snugrl.experiments.play.rendering import open_rendering, show_frame
from snugrl.resources.probe import probe_env
from snugrl.runs.checkpoints import Checkpoint
from snugrl.runs.events import Link
from snugrl.runs.folder import RunFolder
from snugrl.runs.plan import pluralize
from snugrl.runs.report.text import format_score
from snugrl.runs.stored_weights import read_weights, require_same_spec, weight_shapes
from snugrl.seeding import held_out_seed
from snugrl.training.evaluation import Evaluator
from snugrl.training.host_loop import host_action
from snugrl.training.selfplay.players import ActingNetwork, GameBatch, NetworkPlayer

_WATCHED = 3
"""Episodes, by default. Games go on until the person leaves."""


def play_episodes(
    folder: RunFolder,
    settings: Settings,
    code: UserCode,
    link: Link,
    checkpoint: Checkpoint,
    seed: int,
    episodes: int | None,
) -> list[float]:
    """The return of each episode that was played before the person left."""
    probe = probe_env(settings, code, 1, link.beat)
    require_same_spec(folder, spec := probe.spec)
    with (
        open_envs(settings, code, [0], link.beat)
        if spec.players
        else open_rendering(settings, code, link.beat, folder.path, jax_env=probe.jax_env is not None)
    ) as (env,):
        algorithm = build_algorithm(settings, spec, code)
        weights = read_weights(checkpoint, weight_shapes(algorithm, spec))
        evaluator, leaves = Evaluator(settings, EvalEnv(spec, None), algorithm, weights, 1), jax.tree.leaves(weights)
        envs, returns = vector_env_over([env], spec, link.beat, 1), list[float]()
        if isinstance(env, HostGame) and spec.players:
            agent = NetworkPlayer(ActingNetwork(evaluator.act.run, evaluator.carry, spec.players), leaves)
            # A seed of its own, or a person would know the cards from the last time.
            batch = GameBatch(envs, spec, secrets.randbits(31))
            played = _games(batch, HumanPlayer(env, spec.players), agent, evaluator.limit)
        else:
            played, episodes = _watched(envs, env, evaluator, leaves, held_out_seed(seed)), episodes or _WATCHED
        with suppress(EOFError, BrokenPipeError):
            for total in itertools.islice(played, episodes):
                returns.append(total)
    return returns


def _watched(envs: VectorEnv, env: HostEnv, evaluator: Evaluator, weights: list[Any], seed: int) -> Iterator[float]:
    """The agent's return in each episode."""
    counts = count.inference_counts(seed)
    for number in itertools.count():
        envs.start(seed, "eval env", number)
        show_frame(env)
        carry, length = evaluator.carry, 0
        while not envs.current.last[0] and length < evaluator.limit:
            carry, action = evaluator.act.run(weights, carry, envs.current, count.as_words(counts))
            step_envs(envs, host_action(action, length, "a watched episode"))
            counts[count.TICKS] += 1
            length += 1
            show_frame(env)
        total, cut = envs.returns()[0], "" if envs.current.last[0] else ", cut short at the step limit"
        print(f"Episode {number + 1}: return {format_score(total)} in {pluralize(length, 'step')}{cut}", flush=True)
        yield total


def _games(batch: GameBatch, human: HumanPlayer, agent: NetworkPlayer, limit: int) -> Iterator[float]:
    """The person's payoff in each game. They take the seats in turn, and the agent takes all the others."""
    envs, only = batch.vector_env, np.array([0])
    for number in itertools.count():
        envs.start(batch.seed, "eval env", number)
        batch.moved[:] = False
        human.greet(number + 1)
        for _ in range(limit):
            player = human if batch.current.mover[0] == batch.current.seat[0] else agent
            batch.play(only, [(player, only)] if len(batch.awaiting(only)) else [])
            if batch.current.last[0]:
                break
        human.show_result(envs.finished.pop() if envs.finished else None)
        yield envs.returns()[0]
