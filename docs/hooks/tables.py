"""The manual's tables of settings, abilities and presets, made from the source."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from snugrl.algorithms.catalog import GROUP_CLASSES, algorithm_defaults, group_settings
from snugrl.algorithms.presets import Preset, read_presets
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.config.algorithms import AlgoSettings, OffPolicySettings
from snugrl.config.fields import Group
from snugrl.config.keys import as_typed
from snugrl.config.policies import PolicySettings

ACTIONS = {"any": "any", "bounded": "any that are bounded", "discrete": "discrete", "continuous": "bounded Box"}
RECURRENCE = {"optional": "optional", "required": "always", "never": "no", "built-in": "built in"}
SETTING_COLUMNS = ("key", "default", "meaning")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def assignments(values: dict[str, object]) -> str:
    return " ".join(f"`{key}={as_typed(value)}`" for key, value in values.items())


def setting_rows(prefix: str, group: type[Group], defaults: dict[str, object]) -> list[tuple[str, str, str]]:
    return [
        (f"`{key}`", "" if default is None else f"`{default}`", description)
        for key, default, description in group_settings(prefix, group, defaults)
        if description
    ]


def settings(group: str = "") -> str:
    if group == "policy":
        return table(SETTING_COLUMNS, setting_rows("policies.NAME", PolicySettings, {}))
    if group != "off_policy":
        return table(SETTING_COLUMNS, setting_rows(group, GROUP_CLASSES[group], {}))
    inherited = setting_rows("algo", AlgoSettings, {})
    return table(SETTING_COLUMNS, [row for row in setting_rows("algo", OffPolicySettings, {}) if row not in inherited])


def hyperparameters(algo: str) -> str:
    defaults = algorithm_defaults(algo)
    rows = [row for row in setting_rows("algo", ALGORITHMS[algo], defaults) if row[0] != "`algo.name`"]
    text = "These are the defaults, before any [rule or preset](#defaults). [Settings](../settings.md) has the rest."
    if others := {key: value for key, value in defaults.items() if not key.startswith("algo.")}:
        text += f" For those, `{algo}` sets {assignments(others)}."
    return f"{text}\n\n{table(SETTING_COLUMNS, rows)}"


def hides(first: Preset, later: Preset) -> bool:
    """Whether `first` applies wherever `later` would, as a variant's own preset does to one that it inherits."""
    return first.envs == later.envs and first.when.items() <= later.when.items()


def preset_scope(preset: Preset) -> str:
    conditions = [f"with {replace(preset, envs=[]).scope}"] if preset.when else []
    return "<br>".join([*(f"`{glob}`" for glob in preset.envs), *conditions])


def presets(algo: str) -> str:
    own = read_presets(algo)
    rules = [(rule.scope, assignments(rule.settings), rule.why) for rule in own.rules]
    text = "Every [rule](index.md#defaults) that holds applies, in this order.\n\n"
    text += table(("for", "settings", "why"), rules)
    named = [each for at, each in enumerate(own.named) if not any(hides(other, each) for other in own.named[:at])]
    rows = [(preset_scope(each), assignments(each.settings), each.why) for each in named]
    if rows:
        text += "\n\nOn these envs, the first preset that matches applies in place of the rules.\n\n"
        text += table(("envs", "settings", "why"), rows)
    return text


def supported(algo: str) -> dict[str, str]:
    can = ALGORITHMS[algo].abilities
    return {
        "learns": "offline" if can.offline else "off-policy" if can.off_policy else "on-policy",
        "actions": ACTIONS[can.actions],
        "recurrent": RECURRENCE[can.recurrence],
        "multi-agent": "yes" if can.trains_teams else "no",
        "self-play": "yes" if can.self_play else "no",
        "parallel actors": "yes" if can.actors else "no",
    }


def abilities(algo: str) -> str:
    row = supported(algo)
    return table(list(row), [list(row.values())])


def algorithms() -> str:
    rows = [(f"[`{algo}`]({algo}.md)", *supported(algo).values()) for algo in ALGORITHMS]
    return table(("ALGO", *supported("ppo")), rows)


TABLES = {each.__name__: each for each in (settings, hyperparameters, presets, abilities, algorithms)}
