"""The commands and their arguments. Each imports its work only when it runs, so that `--help` is instant."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

import snugrl
from snugrl.cli import completion
from snugrl.errors import InputError, RefusedError

if TYPE_CHECKING:
    from snugrl.runs.trust import Consent


class CommandResult(NamedTuple):
    """A command's result, for `--json` and for people."""

    data: Mapping[str, Any]
    text: str
    exit_code: int | None = None
    """For `watch`: the exit code of its command, which has the standard output to itself."""


app = typer.Typer(
    help="Deep reinforcement learning that fits the machine it runs on.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Experiment = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ALGO ENV [KEY=VALUE ...]",
        help="ALGO is an algorithm such as ppo, dqn or sac, auto to have one chosen, "
        "for a dataset bc, td3bc or offline-iql, "
        "for multi-agent RL one such as mappo, qmix or masac, or file.py:Class. "
        "ENV is a Gymnasium id, file.py:name, or LIBRARY/NAME as in gymnax/NAME, jaxmarl/NAME, smax/MAP, "
        "pettingzoo/NAME, openspiel/NAME or envpool/ID. "
        "Settings look like steps=1e6 or net.hidden=[64,64].",
        autocompletion=completion.experiment,
    ),
]
Changes = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]", help="Settings to change.")]
AnyChanges = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE ...]", help="Settings to change.", autocompletion=completion.keys),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings. Arguments override it.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The new run folder.")]
PolicySeed = Annotated[int | None, typer.Option(metavar="N", help="Whose policy. By default the first seed's.")]
PolicyStep = Annotated[str | None, typer.Option("--step", metavar="STEP", help="A checkpoint's step, or best.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the code that a folder brings or names, though you did not make it.")
]
AllowChanges = Annotated[
    bool, typer.Option("--allow-changes", help="Resume although the run's code or its config.yaml has been edited.")
]
# `main` reads these two itself, since they also shape the errors of arguments that do not parse.
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and all else on standard error.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the whole traceback of an error.")]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"snugrl {snugrl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    arguments: Experiment = None,
    config: Config = None,
    out: Out = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out if there is one, even a finished one.")
    ] = False,
    trust_code: TrustCode = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Plan a run, and train it if it fits."""
    gc.disable()  # Scanning the objects of these imports, which are never garbage, would be a tenth of their time.
    try:
        from snugrl.experiments import commands
        from snugrl.runs.report.text import summary_text
    finally:
        gc.enable()

    given = _parse_settings(arguments, "algo.name", "env")
    options: dict[str, Any] = {"resume": True} if resume else {}
    summary = commands.train(given, config, out, _consent(trust_code), **options)
    return CommandResult(summary, summary_text(summary))


@app.command()
def plan(
    arguments: Experiment = None,
    config: Config = None,
    trust_code: TrustCode = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Show what a run would need, and whether it fits."""
    from snugrl.experiments import commands

    result = commands.plan(_parse_settings(arguments, "algo.name", "env"), config, _consent(trust_code))
    if not result["fits"]:
        raise RefusedError(result["error"], code="does_not_fit", details=result)
    return CommandResult(result, str(snugrl.Plan.model_validate(result)))


@app.command()
def resume(
    folder: Folder,
    arguments: AnyChanges = None,
    step: Annotated[str | None, typer.Option("--from", metavar="STEP", help="Branch from this checkpoint.")] = None,
    out: Out = None,
    trust_code: TrustCode = False,
    allow_changes: AllowChanges = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Resume a run, a sweep or a study, extend a run, or branch from one."""
    from snugrl.experiments import commands
    from snugrl.experiments.discovery import kind_of
    from snugrl.experiments.sweeps import sweep
    from snugrl.runs.report.study_text import study_text
    from snugrl.runs.report.text import summary_text, sweep_text

    if (kind := kind_of(folder)) != "run" and (step or out):
        message = f"{folder} is a {kind}. To branch, give the folder of one of its runs."
        raise InputError(message, code="invalid_argument")
    if kind == "study":
        from snugrl.experiments.tuning.stored import require_optuna

        require_optuna()
        from snugrl.experiments.tuning import tune

        study = tune.resume(folder, _parse_settings(arguments), _consent(trust_code, allow_changes))
        return CommandResult(study, study_text(study))
    if kind == "sweep":
        result = sweep.resume(folder, _parse_settings(arguments), _consent(trust_code, allow_changes))
        return CommandResult(result, sweep_text(result))
    summary = commands.resume(folder, _parse_settings(arguments), step, out, _consent(trust_code, allow_changes))
    return CommandResult(summary, summary_text(summary))


@app.command()
def sweep(
    arguments: Experiment = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=[A,B,C]", help="A setting's values. Give it once for each setting.")
    ] = None,
    config: Config = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The sweep's folder.")] = None,
    trust_code: TrustCode = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Grid-search hyperparameters, with as many runs at once as fit, and rank them."""
    from snugrl.config.validation import parse_distinct
    from snugrl.experiments.sweeps import sweep
    from snugrl.runs.report.text import sweep_text

    given = _parse_settings(arguments, "algo.name", "env")
    result = sweep.sweep(given, parse_distinct(vary or []), config, out, _consent(trust_code))
    return CommandResult(result, sweep_text(result))


@app.command()
def tune(
    arguments: Experiment = None,
    search: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=SPACE",
            help="log(1e-5,1e-2), uniform(0.9,1), int(1,8) or a list, in quotes. Give it once for each setting. "
            "By default, the algorithm's own space.",
        ),
    ] = None,
    trials: Annotated[str | None, typer.Option(metavar="N", help="How many. Under pbt, the population.")] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="A limit such as 30m, with or without --trials.")
    ] = None,
    scheduler: Annotated[
        str, typer.Option(metavar="NAME", help="asha stops poor trials, pbt is population-based training, or none.")
    ] = "asha",
    sampler: Annotated[str, typer.Option(metavar="NAME", help="tpe or random.")] = "tpe",
    metric: Annotated[
        str, typer.Option(metavar="NAME", help="The objective. With - before it, lower is better.")
    ] = "eval_return",
    rung: Annotated[
        str | None, typer.Option(metavar="STEPS", help="Where trials are first compared. Under pbt, how often.")
    ] = None,
    finalists: Annotated[int, typer.Option(metavar="N", help="The best trials, which are compared again.")] = 3,
    fresh_seeds: Annotated[int, typer.Option(metavar="N", help="The seeds on which the winner is scored.")] = 5,
    config: Config = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The study's folder.")] = None,
    trust_code: TrustCode = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Search hyperparameters with Optuna, and score the winner on fresh seeds."""
    from snugrl.config.validation import parse_distinct
    from snugrl.experiments.tuning.stored import require_optuna
    from snugrl.runs.report.study_text import study_text

    require_optuna()
    from snugrl.experiments.tuning import tune

    given, space = _parse_settings(arguments, "algo.name", "env"), parse_distinct(search or [])
    options = {"trials": trials, "time": time, "scheduler": scheduler, "sampler": sampler, "metric": metric}
    counts = {"rung": rung, "finalists": finalists, "fresh_seeds": fresh_seeds}
    result = tune.tune(given, space, options | counts, config, out, _consent(trust_code))
    return CommandResult(result, study_text(result))


@app.command("eval")
def evaluate(
    folder: Folder,
    arguments: Changes = None,
    episodes: Annotated[str | None, typer.Option(metavar="N", help="Episodes per seed.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Evaluate only this seed.")] = None,
    step: PolicyStep = None,
    opponent: Annotated[
        str | None, typer.Option(metavar="WHO", help="For a game or a team: random, a run folder or file.py:name.")
    ] = None,
    cross_play: Annotated[
        bool, typer.Option("--cross-play", help="Play every seed with and against every other.")
    ] = False,
    entrants: Annotated[
        list[str] | None, typer.Option("--with", metavar="WHO", help="Add to the cross-play: as for --opponent.")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record the episodes: .mp4, .webm or .gif.")
    ] = None,
    trust_code: TrustCode = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Evaluate a run's policies on fresh envs."""
    from snugrl.experiments import commands
    from snugrl.runs.report.text import eval_text

    changes = _parse_settings(arguments) | ({} if episodes is None else {"eval.episodes": episodes})
    others = entrants or ([] if cross_play else None)
    result = commands.evaluate(folder, changes, seed, step, opponent, video, _consent(trust_code), others)
    return CommandResult(result, eval_text(result))


@app.command()
def record(
    folder: Folder,
    episodes: Annotated[str, typer.Option(metavar="N", help="How many to play.")],
    out: Annotated[str, typer.Option(metavar="DATASET", help="A new folder, or a Minari id such as robot/expert-v0.")],
    arguments: Changes = None,
    seed: PolicySeed = None,
    step: PolicyStep = None,
    trust_code: TrustCode = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Write episodes of the trained agent as a Minari dataset."""
    from snugrl.experiments import commands
    from snugrl.runs.report.text import record_text

    changes = _parse_settings(arguments) | {"eval.episodes": episodes}
    result = commands.record(folder, out, changes, seed, step, _consent(trust_code))
    return CommandResult(result, record_text(result))


@app.command()
def play(
    folder: Folder,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default 3, or in a game until you quit.")
    ] = None,
    seed: PolicySeed = None,
    step: PolicyStep = None,
    trust_code: TrustCode = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Watch the trained agent, or in a game play against it."""
    from snugrl.cli.text import play_text
    from snugrl.experiments.play.command import play

    result = play(folder, seed, step, episodes, _consent(trust_code))
    return CommandResult(result, play_text(result))


@app.command()
def export(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file to write.")],
    seed: Annotated[int | None, typer.Option(metavar="N", help="By default the first.")] = None,
    step: PolicyStep = None,
    player: Annotated[str | None, typer.Option(metavar="NAME", help="In a game whose seats differ: whose.")] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one of several policies.")] = None,
    trust_code: TrustCode = False,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Write the policy as ONNX, to run without JAX or snugrl."""
    from snugrl.experiments import commands
    from snugrl.runs.report.text import export_text

    result = commands.export(folder, file, seed, step, player, _consent(trust_code), policy)
    return CommandResult(result, export_text(result))


@app.command()
def check(
    arguments: Annotated[list[str], typer.Argument(metavar="ENV [KEY=VALUE ...]", help="The env, and its settings.")],
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Play an env at random, and report what is wrong with it."""
    from snugrl.experiments import commands
    from snugrl.runs.report.text import check_text

    result = commands.check(_parse_settings(arguments, "env"))
    return CommandResult(result, check_text(result))


@app.command()
def doctor(
    python: Annotated[str | None, typer.Option(metavar="PATH", help="Another interpreter to look at too.")] = None,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Show what this machine has and what processes see of it, with the fix for each problem."""
    from snugrl.resources.doctor import run_doctor
    from snugrl.runs.report.text import doctor_text

    result = run_doctor(python)
    return CommandResult(result, doctor_text(result))


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR [DIR ...]", help="Runs, sweeps or folders of them.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A page (.html), learning curves (.png, .svg, .pdf), their numbers (.csv) or a table of final scores "
            "(.tex). By default report.html, in DIR if there is one.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A metric to show. Give it once for each. By default the return."),
    ] = None,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Write a page, a figure or a table on one run, or compare several."""
    from snugrl.experiments import reporting

    path = str(reporting.report(folders, out, metric or ()))
    return CommandResult({"status": "finished", "report": path}, path)


@app.command()
def ls(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="By default runs/.")] = None,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """List the runs, sweeps and studies in a folder."""
    from snugrl.cli.text import listing_text
    from snugrl.experiments.listing import list_runs

    path = folder or Path("runs")
    entries = list_runs(path) if folder or path.exists() else []
    return CommandResult({"status": "finished", "runs": entries}, listing_text(path, entries))


@app.command()
def settings(
    algo: Annotated[
        str | None,
        typer.Argument(metavar="[ALGO]", help="By default every algorithm.", autocompletion=completion.algorithms),
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="WORD", help="Look in keys, descriptions and other libraries' names.")
    ] = None,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """List an algorithm's settings, with their defaults."""
    from snugrl.algorithms.catalog import find_settings
    from snugrl.cli.text import settings_text

    result = find_settings(algo, search)
    return CommandResult(result, settings_text(result, algo))


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARG ...]", help="Any training script.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For summary.json and the report.")] = None,
    stall: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="No output or work for so long is a hang.")
    ] = 300,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Its limit. By default, what is free.")] = None,
    restart_with: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Near the limit or on a hang, stop it and run this.")
    ] = None,
    max_restarts: Annotated[int, typer.Option(metavar="N", min=0, help="After these it only observes.")] = 20,
    json: Json = False,
    debug: Debug = False,
) -> CommandResult:
    """Run any command, and name its leaks and hangs."""
    from snugrl.config.units import parse_size
    from snugrl.runs.report.text import watch_text
    from snugrl.runtime.watch import watching

    try:
        limit = None if memory is None else parse_size(memory)
    except ValueError as error:
        raise InputError(f"--memory {memory}: {error}.", code="invalid_argument") from None
    summary = watching.watch(command, watching.WatchOptions(stall, limit, restart_with, max_restarts), out)
    return CommandResult(summary, watch_text(summary), summary["exit_code"])


def _consent(trust_code: bool, allow_changes: bool = False) -> Consent:
    from snugrl.runs.trust import Consent

    return Consent(trust_code, allow_changes)


def _parse_settings(arguments: list[str] | None, *leading: str) -> dict[str, Any]:
    """Reads bare words as the `leading` keys, and the rest as KEY=VALUE."""
    from snugrl.config.validation import parse_assignments

    rest, given = list(arguments or ()), {}
    for key in leading:
        # A path may hold an equals sign, as in lr=0.1/env.py:make.
        if rest and ("=" not in rest[0] or Path(rest[0].rpartition(":")[0]).is_file()):
            given[key] = rest.pop(0)
    return given | parse_assignments(rest)
