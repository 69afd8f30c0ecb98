"""Trains the shipped settings for a fixed budget, and holds the median score of fresh seeds to a mark.

    python benchmarks/learning.py [ROW ...] [--untimed] [--results FILE --seeds 0,1,2 --set KEY=VALUE ...]

Results go to results/learning.jsonl, and a seed that has one there is not trained again. A row holds if it reaches its
mark and no run reports that it is not learning. One with no mark is a control, or an env that the rules were tuned on.
A team's return is the mean over its agents.
"""

import argparse
import sys

from measures import EXPLOITABILITY, LEAD_OVER_RANDOM, PAYOFF, WINS, WINS_IN_EACH_SEAT, reaches
from scoreboard import Row, Scoreboard, median_of, parse_arguments, run_snugrl

HIDDEN_VELOCITY = ":hidden_velocity_cartpole"
SPREAD = "jaxmarl/MPE_simple_spread_v3"
SPEAKER_LISTENER = "jaxmarl/MPE_simple_speaker_listener_v4"
RIVALS = ("checkpoint_every=100k", "checkpoint_keep=20")
NOT_LEARNING = {"no_better_than_random", "no_reward", "entropy_collapsed", "values_diverging", "actions_at_bounds"}

ROWS = {
    "ppo-cartpole": Row("ppo", "CartPole-v1", 100_000, 475),
    "ppo-acrobot": Row("ppo", "Acrobot-v1", 500_000, -90),
    "ppo-lunarlander": Row("ppo", "LunarLander-v3", 1_000_000, 250),
    "ppo-halfcheetah": Row("ppo", "HalfCheetah-v5", 1_000_000, 4000),
    **{
        f"ppo-{env[:-3].lower()}": Row("ppo", env, 300_000, None) for env in ("Ant-v5", "BipedalWalker-v3", "Hopper-v5")
    },
    **{f"{algo}-breakout": Row(algo, "gymnax/Breakout-MinAtar", 10_000_000, 50, seeds=1) for algo in ("ppo", "pqn")},
    **{
        f"ppo-{cell}": Row("ppo", HIDDEN_VELOCITY, 300_000, 450, (f"net.recurrent={cell}",)) for cell in ("gru", "lstm")
    },
    **{f"{algo}-cartpole": Row(algo, "CartPole-v1", 500_000, 450) for algo in ("a2c", "impala", "pqn")},
    "pg-cartpole": Row("pg", "CartPole-v1", 500_000, 400),
    "pqn-acrobot": Row("pqn", "Acrobot-v1", 500_000, -90),
    **{f"{algo}-cartpole": Row(algo, "CartPole-v1", 100_000, 450) for algo in ("dqn", "rainbow")},
    **{f"{algo}-acrobot": Row(algo, "Acrobot-v1", 100_000, -90) for algo in ("dqn", "rainbow")},
    "dqn-pong": Row("dqn", "ALE/Pong-v5", 500_000, 10, seeds=1),
    "r2d2-cartpole": Row("r2d2", HIDDEN_VELOCITY, 300_000, 450),
    **{f"{algo}-pendulum": Row(algo, "Pendulum-v1", 20_000, -180) for algo in ("sac", "td3", "ddpg", "tqc")},
    "sac-halfcheetah": Row("sac", "HalfCheetah-v5", 100_000, 5000, seeds=1),
    "tqc-bipedalwalker": Row("tqc", "BipedalWalker-v3", 100_000, 250, seeds=1),
    "dreamer-cartpole": Row("dreamer", "CartPole-v1", 30_000, 400),
    "dreamer-pendulum": Row("dreamer", "Pendulum-v1", 10_000, -250, seeds=1),
    **{f"{algo}-spread": Row(algo, SPREAD, 2_000_000, -13.4) for algo in ("iql", "vdn", "qmix", "shaq")},
    **{f"{algo}-spread": Row(algo, SPREAD, 5_000_000, -12) for algo in ("ippo", "mappo")},
    "mappo-2s3z": Row("mappo", "smax/2s3z", 2_000_000, 90, seeds=1, measure=WINS),
    "qmix-3m": Row("qmix", "smax/3m", 2_000_000, 85, seeds=1, measure=WINS),
    "transfqmix-spread": Row("transfqmix", SPREAD, 2_000_000, -14.5, seeds=1),
    "mappo-speaker-listener": Row("mappo", SPEAKER_LISTENER, 1_000_000, -18),
    "masac-speaker-listener": Row("masac", SPEAKER_LISTENER, 300_000, -18, ("env_args.action_type=Continuous",)),
    "ippo-tag": Row("ippo", "jaxmarl/MPE_simple_tag_v3", 2_000_000, 3, RIVALS, measure=LEAD_OVER_RANDOM),
    # These marks are the scores of JaxMARL's own IPPO, from peers/score_jaxmarl.py.
    "ippo-overcooked": Row("ippo", "jaxmarl/overcooked", 5_000_000, 240, seeds=1),
    "ippo-hanabi": Row("ippo", "jaxmarl/hanabi", 10_000_000, 4.41, seeds=1),
    "ppo-playground": Row("ppo", "playground/CartpoleBalance", 5_000_000, 900, seeds=1),
    "ppo-craftax": Row("ppo", "craftax/Craftax-Classic-Symbolic-v1", 1_000_000, 3.5, seeds=1),
    "ppo-snake": Row("ppo", "jumanji/Snake-v1", 5_000_000, 61.3, seeds=1),  # Ten times random legal play
    "sac-swingup": Row("sac", "dm_control/cartpole-swingup", 100_000, 800, seeds=1),
    "ppo-kuhn": Row("ppo", "openspiel/kuhn_poker", 500_000, 0.07, measure=EXPLOITABILITY),
    "ppo-leduc": Row("ppo", "openspiel/leduc_poker", 3_000_000, 0.6, seeds=1, measure=EXPLOITABILITY),
    "ppo-connect-four": Row("ppo", "openspiel/connect_four", 1_000_000, 95, seeds=1, measure=WINS_IN_EACH_SEAT),
    "ppo-pgx": Row("ppo", "pgx/connect_four", 2_000_000, 95, seeds=1, measure=WINS_IN_EACH_SEAT),
    "ppo-gin-rummy": Row("ppo", "rlcard/gin-rummy", 300_000, 0, seeds=1, measure=PAYOFF),
}
# For each preset that is not a paper's, what its env scores by the rules alone.
WITH_PRESETS = "ppo-breakout", "ppo-kuhn", "mappo-spread", "iql-spread", "mappo-2s3z", "qmix-3m", "dqn-pong"
ROWS |= {f"{name}-no-preset": ROWS[name]._replace(mark=None, seeds=1, hidden=True) for name in WITH_PRESETS}
# Other ways to compute the same, which must reach the same marks.
VARIANTS = {
    "bfloat16": (("net.precision=bfloat16",), ("ppo-lunarlander", "dqn-acrobot", "sac-pendulum")),
    "learners": (("learners=2",), ("ppo-cartpole", "dqn-cartpole", "ppo-breakout")),
}
ROWS |= {
    f"{name}-{suffix}": ROWS[name]._replace(given=given)
    for suffix, (given, names) in VARIANTS.items()
    for name in names
}
# What a GPU's defaults learn, computed on the CPU.
WIDE = "envs=1024", "algo.rollout_steps=32"
ROWS |= {
    "ppo-breakout-wide": ROWS["ppo-breakout"]._replace(given=(*WIDE, "algo.minibatches=32")),
    "pqn-breakout-wide": ROWS["pqn-breakout"]._replace(given=(*WIDE, "algo.minibatches=64")),
    "ppo-playground-wide": ROWS["ppo-playground"]._replace(
        steps=10_000_000, given=("envs=1024", "algo.rollout_steps=128", "algo.minibatches=64")
    ),
    "mappo-spread-wide": Row("mappo", SPREAD, 10_000_000, -12, (*WIDE, "algo.minibatches=32"), seeds=1, hidden=True),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments = parse_arguments(parser, ROWS, "learning.jsonl")
    board, missed = Scoreboard(arguments), False
    print("| row | steps | by seed | median | mark | findings | holds |\n|" + " --- |" * 7, flush=True)
    for name in arguments.rows:
        row = ROWS[name]
        results = board.results(name, row, "snugrl", run_snugrl)
        score, found = (
            median_of(results, "score"),
            NOT_LEARNING & {kind for each in results for kind in each["findings"]},
        )
        holds = row.mark is None or (reaches(score, row.mark, row.measure) and not found)
        missed |= not holds
        listed = ", ".join(f"{each['score']:.4g}" for each in results)
        cells = name, f"{row.steps:,}", listed, f"{score:.4g}", row.mark, ", ".join(found), "yes" if holds else "**no**"
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
