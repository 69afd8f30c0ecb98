"""Writes the tables in settings.md from the settings' types: `python docs/settings_page.py`."""

from pathlib import Path

from pydantic import BaseModel

from snugrl.config import algorithms, settings

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- The rest is written by settings_page.py. -->\n"
SECTIONS = {
    "The run": ("", settings.Settings),
    "Networks": ("net.", settings.NetSettings),
    "Evaluation": ("eval.", settings.EvalSettings),
    "Every algorithm": ("algo.", algorithms.AlgoSettings),
    "ppo, a2c and pg": ("algo.", algorithms.PolicyGradientSettings),
    "ippo and mappo, beside those of ppo": ("algo.", algorithms.TeamPolicySettings),
    "impala": ("algo.", algorithms.ImpalaSettings),
    "Every algorithm with a replay": ("algo.", algorithms.OffPolicySettings),
    "Every Q-learner": ("algo.", algorithms.QSettings),
    "dqn and rainbow": ("algo.", algorithms.DqnSettings),
    "r2d2": ("algo.", algorithms.R2d2Settings),
    "iql, vdn, qmix and shaq": ("algo.", algorithms.MixingSettings),
    "ddpg, td3 and sac": ("algo.", algorithms.ControlSettings),
    "ddpg and td3": ("algo.", algorithms.Td3Settings),
    "sac": ("algo.", algorithms.SacSettings),
    "dreamer": ("algo.", algorithms.DreamerSettings),
    "Self-play": ("selfplay.", settings.SelfPlaySettings),
    "W&B": ("wandb.", settings.WandbSettings),
    "Replay": ("replay.", settings.ReplaySettings),
}


def default_of(field) -> str:
    if field.is_required():
        return ""
    value = field.get_default(call_default_factory=True)
    if isinstance(value, dict):
        return "`{" + ", ".join(f"{name}: {item}" for name, item in value.items()) + "}`"
    if value is None:
        return "`auto`" if "`auto`" in field.description else "`none`"
    return f"`{str(list(value) if isinstance(value, tuple) else value).lower()}`"


def rows_of(prefix: str, group: type[BaseModel]) -> list[str]:
    shared = group.__bases__[0].model_fields if prefix == "algo." else {}
    return [
        f"| `{prefix}{name}` | {default_of(field)} | {field.description} |"
        for name, field in group.model_fields.items()
        if field.description and (name not in shared or shared[name].default != field.default)
    ]


def page() -> str:
    lines = []
    for title, (prefix, group) in SECTIONS.items():
        lines += ["", f"## {title}", "", "| key | default | meaning |", "| --- | --- | --- |", *rows_of(prefix, group)]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
