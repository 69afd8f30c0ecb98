"""The Spec: all that networks, buffers and the planner know about an env."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from snugrl.envs import spaces
from snugrl.envs.actions import ActionLayout
from snugrl.envs.lazy import NDArray, np
from snugrl.envs.precision import require_precision
from snugrl.envs.spaces import Leaf, Path, Space, leaf_name
from snugrl.envs.step import Arrays, Step, aligned_zeros
from snugrl.envs.team import Membership, Team, list_agents
from snugrl.errors import InputError

MASK_KEY = "action_mask"
MaskSource = str
"""`obs`, `info`, `method` or `state`, or the `mask_source` of an adapter whose library has a form of its own."""
_MASK_CALLS = {
    "obs": f'obs["{MASK_KEY}"]',
    "info": f'info["{MASK_KEY}"]',
    "field": f"obs.{MASK_KEY}",
    "method": "env.action_masks()",
    "pgx": "state.legal_action_mask",
    "state": "env.get_avail_actions(state)",
}
_MIN_IMAGE_SIDE = 5
_MIN_FLOAT_IMAGE_SIDE = 32


class ImageLayout(NamedTuple):
    """Where an image leaf keeps its rows and columns. Its other axes are channels."""

    name: str
    axes: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Spec:
    """An env's observation and action spaces, its action mask and time limit, and its agents if it has several."""

    observation_space: Space
    action_space: Space
    mask: MaskSource | None = None
    """Where the env puts its action mask."""
    max_steps: int | None = None
    """The env's own limit on an episode, if it declares one."""
    team: Team | None = None
    """If several agents act at once. The spaces are then those that all of them share."""
    players: Team | None = None
    """If it is a game: its seats, which share the spaces in the same way."""
    rules: str | None = None
    """The library's name for the game, with its parameters, if the library can list its tree."""
    scale_integers: bool = False
    """`net.scale_integers`. It is here, and not stored with the spaces, for the parts that are built from a Spec."""
    normalizer: Literal["robust", "peak", "plain"] = "robust"
    """Likewise, from `net.normalizer`."""
    normalize_boards: bool = False
    """Whether a small image with wide bounds is left to the normaliser, and so not scaled as pixels are."""

    @classmethod
    def of_agent(
        cls, observations: Space, actions: Space, mask: MaskSource | None, max_steps: int | None = None
    ) -> Spec:
        """One agent's Spec. A mask in the observation comes before `mask`, and only discrete actions have one."""
        if isinstance(observations, dict) and MASK_KEY in observations:
            mask = "obs"
        return cls(observations, actions, mask if ActionLayout(actions).choices else None, max_steps)

    @classmethod
    def of_team(cls, team: Team, max_steps: int | None) -> Spec:
        return cls(team.observation_space, team.action_space, team.mask, max_steps, team)

    @classmethod
    def of_game(cls, players: Team, max_steps: int | None, rules: str | None = None) -> Spec:
        return cls(players.observation_space, players.action_space, players.mask, max_steps, None, players, rules)

    def of_one_agent(self) -> Spec:
        """The spaces that a team shares, as those of a single agent."""
        return replace(self, team=None)

    @property
    def group(self) -> Team | None:
        """The team or the players, whichever it has."""
        return self.team or self.players

    @property
    def wins(self) -> bool:
        """Whether an episode can be won."""
        return bool(self.players or (self.team and self.team.wins))

    @property
    def agent_axes(self) -> tuple[int, ...]:
        return (len(self.team.agents),) if self.team else ()

    @property
    def observed_space(self) -> Space:
        """The observation space without a mask in it."""
        space = self.observation_space
        if self.mask == "obs" and isinstance(space, dict):
            return {key: part for key, part in space.items() if key != MASK_KEY}
        return space

    @cached_property
    def actions(self) -> ActionLayout:
        """The action space as policies see it: its discrete `choices`, and its `continuous` dimensions."""
        return ActionLayout(self.action_space)

    @cached_property
    def action_limits(self) -> NDArray[np.float32]:
        """Where the env clips each continuous output of a policy, low and high. Over unlike agents, the widest."""
        members = self.group.members if self.group else (self,)
        lows, highs = np.stack([member.actions.limits(self.actions.continuous) for member in members], 1)
        return np.array([np.nanmin(lows, 0), np.nanmax(highs, 0)], np.float32)

    @cached_property
    def paths(self) -> dict[str, tuple[Path, Leaf]]:
        """The leaves that a network takes, by their name in `Step.obs`, with the keys that lead to them."""
        found: dict[str, tuple[Path, Leaf]] = {}
        for path, leaf in spaces.leaves(self.observed_space):
            if (name := leaf_name("obs", path)) in found:
                message = f"Two parts of the observation space are both called {name}. Rename one."
                raise InputError(message, code="unsupported_space")
            if leaf.size:
                found[name] = (path, leaf)
        if not found:
            message = "The observation space holds nothing to observe. Add at least one value."
            raise InputError(message, code="unsupported_space")
        return found

    @cached_property
    def obs(self) -> dict[str, Leaf]:
        """The `shape`, `dtype`, `low` and `high` of each array in `Step.obs`, by name."""
        return {name: leaf for name, (_, leaf) in self.paths.items()}

    @cached_property
    def constants(self) -> dict[str, tuple[Path, Leaf]]:
        """The leaves that no network can read, and that must therefore never change."""
        found = spaces.leaves(self.observed_space)
        return {leaf_name("obs", path): (path, leaf) for path, leaf in found if leaf.kind == "Constant"}

    def plays_like(self, other: Spec) -> bool:
        """Whether a policy for the one can take the other's Steps."""

        def layout(spec: Spec) -> Any:
            data: dict[str, Any] = spec.to_json() | {"max_steps": None, "rules": None}
            return data | {kind: data[kind] | {"by_seat": 0, "shaped": 0} for kind in data.keys() & {"team", "players"}}

        return bool(layout(self) == layout(other))

    def require_precision(self) -> None:
        """Refuses spaces whose bounds show that values would be merged or wrapped. Host actions have 64 bits."""
        require_precision(self.obs)
        for member in self.group.members if self.group else (self,):
            found = spaces.leaves(member.action_space)
            require_precision({leaf_name("action", path): leaf for path, leaf in found}, bits=64)

    def zero_step(self, *lead: int) -> Step:
        team, each = self.team, (*lead, *self.agent_axes)
        masked = self.mask or (self.group and not self.group.full_masks.all())
        return Step(
            obs={name: aligned_zeros((*each, *leaf.shape), leaf.stored_dtype) for name, leaf in self.obs.items()},
            reward=aligned_zeros(each, np.float32),
            first=aligned_zeros(lead, bool),
            last=aligned_zeros(lead, bool),
            terminal=aligned_zeros(lead, bool),
            legal=aligned_zeros((*each, self.actions.mask_size), bool) if masked else None,
            alive=aligned_zeros(each, bool) if team else None,
            dead=aligned_zeros(each, bool) if team else None,
            state=aligned_zeros((*lead, team.state_size), np.float32) if team and team.state_size else None,
            seat=aligned_zeros(lead, np.int32) if self.players and self.players.by_seat else None,
            shaping=aligned_zeros(each, np.float32) if team and team.shaped else None,
        )

    def vector_step(self, envs: int) -> Step:
        """A zero Step as a vector env fills it: for a game, with every seat's turns."""
        step = self.zero_step(envs)
        if self.players is None:
            return step
        return step._replace(mover=aligned_zeros((envs,), np.int32), seat=aligned_zeros((envs,), np.int32))

    def zero_action(self, *lead: int) -> Arrays:
        return self.actions.zeros(*lead, *self.agent_axes)

    def random_action(self, rng: np.random.Generator, step: Step) -> Arrays:
        """A uniform legal action for each env of a step."""
        legal = None if step.legal is None else step.legal.reshape(step.reward.size, -1)
        action = self.actions.random(rng, step.reward.size, legal)
        return {name: array.reshape(*step.reward.shape, -1) for name, array in action.items()}

    def for_envs(self, action: Arrays) -> Sequence[Any]:
        """One valid env action for each row of a NumPy batch. A team's is a dict by agent.

        Where a game's seats have different action spaces, the rows are left for whoever knows the mover.
        """
        if self.team is None and (self.players is None or self.players.same_action_space):
            return self.actions.for_envs(action)
        rows = ({name: array[row] for name, array in action.items()} for row in range(len(next(iter(action.values())))))
        return [self.team.for_env(row, np) if self.team else row for row in rows]

    def describe(self, *, cnn: bool = True) -> dict[str, str]:
        """A line on each leaf, the actions and the mask, for the plan and for `check`."""
        lines, team = {}, self.team
        if group := self.group:
            lines["agents" if team else "seats"] = f"{len(group.agents)}: {list_agents(group.agents)}"
        for name, leaf in self.obs.items():
            layout = image_layout(leaf) if cnn else None
            what = f"image, {layout.name}" if layout else "vector" if leaf.kind == "Box" else "categories"
            shape = f"{leaf.dtype} {leaf.shape}" if leaf.kind == "Box" else str(leaf)
            lines[name] = f"{shape}: {what}"
        for name, (_, leaf) in self.constants.items():
            lines[name] = f"always {leaf.text}: left out"
        lines["action"] = self._actions_text()
        if self.mask:
            lines["mask"] = _MASK_CALLS.get(self.mask, "the game's legal actions")
        if team:
            own = f"float32 ({team.state_size},), from the env"
            size = len(team.agents) * sum(leaf.size for leaf in self.obs.values())
            lines["state"] = own if team.state_size else f"the agents' observations side by side, {size:,} values"
        return lines

    def _actions_text(self) -> str:
        members = self.group.members if self.group else (self,)
        return " or ".join(dict.fromkeys(spaces.describe(member.action_space) for member in members))

    def __str__(self) -> str:
        more = f", mask from {self.mask}" if self.mask else ""
        if self.team:
            more += f", agents {list(self.team.agents)}, state of {self.team.state_size}, limit {self.max_steps}"
        if self.players:
            more += f", seats {list(self.players.agents)}" + (", told apart" if self.players.apart else "")
        return f"{spaces.describe(self.observation_space)} -> {self._actions_text()}{more}"

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickled dtypes are copies, which would fail the quick check of every observation.
        return Spec.from_json, (self.to_json(),)

    def to_json(self) -> dict[str, Any]:
        if team := self.group:
            own = {"agents": list(team.agents), "members": [member.to_json() for member in team.members]}
            own |= {flag: True for flag in ("by_seat", "shaped") if getattr(team, flag)}
            own |= {"part_of": _membership_json(team.part_of)} if team.part_of else {}
            if self.players:
                return {"players": own | {"apart": team.apart}, "max_steps": self.max_steps, "rules": self.rules}
            return {"team": own | {"state_size": team.state_size, "wins": team.wins}, "max_steps": self.max_steps}
        return {
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
            "mask": self.mask,
            "max_steps": self.max_steps,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Spec:
        if team := data.get("team") or data.get("players"):
            agents, members = tuple(team["agents"]), tuple(map(cls.from_json, team["members"]))
            part_of = _read_membership(team["part_of"]) if "part_of" in team else None
            group = Team(**team | {"agents": agents, "members": members, "part_of": part_of})
            if "players" in data:
                return cls.of_game(group, data["max_steps"], data["rules"])
            return cls.of_team(group, data["max_steps"])
        observations, actions = spaces.from_json(data["observation_space"]), spaces.from_json(data["action_space"])
        return cls(observations, actions, data["mask"], data["max_steps"])


def _membership_json(membership: Membership) -> dict[str, Any]:
    return membership._asdict() | {"allies": [ally.to_json() for ally in membership.allies]}


def _read_membership(data: Mapping[str, Any]) -> Membership:
    return Membership(
        tuple(data["ids"]), tuple(data["everyone"]), tuple(map(Spec.from_json, data["allies"])), data["first"]
    )


def image_layout(leaf: Leaf) -> ImageLayout | None:
    """Recognises an image from its shape. Channels are at the shorter end, or beside a square."""
    shape = leaf.shape
    if leaf.kind not in ("Box", "MultiBinary") or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:
        # Smaller float tables are more often stacked vectors than pictures.
        least = _MIN_IMAGE_SIDE if leaf.dtype == np.uint8 else _MIN_FLOAT_IMAGE_SIDE
        return ImageLayout("one channel", (0, 1)) if min(shape) >= least else None
    a, b, c = shape[-3:]
    channels_first = b == c != a if (a == b) != (b == c) else a < c
    row = len(shape) - (2 if channels_first else 3)
    name = ("stacked, " if len(shape) == 4 else "") + ("channels first" if channels_first else "channels last")
    return ImageLayout(name, (row, row + 1)) if min(shape[row : row + 2]) >= _MIN_IMAGE_SIDE else None
