"""Trains every env in JaxMARL's registry, and in PettingZoo's MPE and SISL, for a few updates with the defaults.

    python benchmarks/team_envs.py [ENV ...]

It fails if one that should train does not, or if one that docs/teams.md lists as not training does.
"""

import sys
from contextlib import redirect_stdout

import mpe2  # noqa: F401  # It registers its envs.
import pettingzoo

import snugrl

with redirect_stdout(sys.stderr):
    import jaxmarl

MABRAX = ("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3")
LEFT_OUT = {*MABRAX, "LearnedPolicyEnemySMAX", *(name for name in jaxmarl.registered_envs if "JaxRobotarium" in name)}
ENVS = [
    *(f"jaxmarl/{name}" for name in jaxmarl.registered_envs),
    *(f"pettingzoo/{name}" for name in pettingzoo.parallel_registry if name.startswith(("mpe/", "sisl/"))),
]
SMALL = {"envs": 2, "steps": 48, "algo.rollout_steps": 8, "net.hidden": [16], "eval.episodes": 0, "log_every": 16}


def outcome(env: str) -> str:
    try:
        with redirect_stdout(sys.stderr), snugrl.Agent("mappo", env, **SMALL) as agent:
            row = agent.learn().metrics[-1]
    except snugrl.SnugError as error:
        return f"refused: {str(error).strip().splitlines()[-1]}"
    policies = [key.partition("/")[2] for key in row if key.startswith("episode_return/")]
    return f"{row['updates']} updates of {', '.join(policies)}"


def main() -> int:
    unexpected = False
    print("| env | outcome | as documented |\n| --- | --- | --- |", flush=True)
    for env in sys.argv[1:] or ENVS:
        result = outcome(env)
        holds = result.startswith("refused") == (env.partition("/")[2] in LEFT_OUT)
        unexpected |= not holds
        print(f"| {env} | {result} | {'yes' if holds else '**no**'} |", flush=True)
    return int(unexpected)


if __name__ == "__main__":
    sys.exit(main())
