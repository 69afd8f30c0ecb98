"""Formats progress and each command's result as plain text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from snugrl.config.units import format_duration, format_size
from snugrl.errors import Finding
from snugrl.runs.events import Progress
from snugrl.runs.plan import pluralize
from snugrl.runs.results import CrossPlay, DoctorResult, EvalResult, ExportResult, RecordResult, SeatRecord
from snugrl.runs.summary import GpuSummary, Summary
from snugrl.runs.verdict import OVERHEADS, PARTS

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Escapes control characters, so that a name or a message cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def format_score(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def progress_text(progress: Progress) -> str:
    recent, evaluated = progress.episode_return, progress.scores.get("eval_return")
    if "rating" in progress.scores:  # Returns in self-play say nothing.
        return f"{progress.step / progress.time:,.0f} steps/s  {'; '.join(_game_rows(progress.scores).values())}"
    parts = [f"{progress.step / progress.time:,.0f} steps/s"] if progress.time else []
    if recent is not None or progress.seconds.get("env", 1):  # An offline run steps no env.
        parts.append("no episode has finished yet" if recent is None else f"return {format_score(recent)}")
    if progress.phase == "evaluating":
        parts.append("evaluating")
    elif evaluated is not None:
        parts.append(f"eval {format_score(evaluated)}")
        parts += [f"success {rate:.0%}"] if (rate := progress.scores.get("success_rate")) is not None else []
    return "  ".join(parts)


def _game_rows(scored: Mapping[str, Any]) -> dict[str, str]:
    if "random_win_rate" in scored:  # A team's `eval_return` is against its own rivals.
        rows = {"random": f"against random {scored['random_win_rate']:.0%} wins"}
    else:
        rows = {"random": f"against random {scored['win_rate']:.0%} wins, payoff {format_score(scored['eval_return'])}"}
    if scored["past_win_rate"] is not None:
        rows["past"] = f"against its past {scored['past_win_rate']:.0%}, {format_score(scored['past_return'])}"
    rows["rating"] = f"rating {scored['rating']:,.0f}"
    if "exploitability" in scored:
        rows["exploitability"] = f"exploitability {format_score(scored['exploitability'])}"
    return rows


def summary_text(summary: Summary) -> str:
    memory, seeds = summary["memory"], summary["seeds"]
    each = f" for each of {len(seeds)} seeds" if len(seeds) > 1 else ""
    rows = {}
    if summary["eval_return"] is not None:
        listed = f" (by seed: {', '.join(format_score(seed['eval_return']) for seed in seeds)})" if each else ""
        rows["eval return"] = format_score(summary["eval_return"]) + listed
        rows |= _aggregate_rows(summary)
        rows |= {f"seed {seed['seed']}": "; ".join(_game_rows(seed).values()) for seed in seeds if "rating" in seed}
    if summary.get("stopped_by"):
        rows["stopped by"] = str(summary["stopped_by"])
    rows["speed"] = f"{summary['steps_per_second']:,.0f} steps/s"
    if verdict := summary["verdict"]:
        rows |= {"time": _time_text(summary["seconds"]), "verdict": verdict["message"]}
    rows |= _gpu_rows(summary["gpus"])
    rows["memory"] = f"{format_size(memory['measured_bytes'])} measured"
    if memory["planned_bytes"]:
        rows["memory"] += f", {format_size(memory['planned_bytes'])} planned"
    if summary["findings"]:
        rows["findings"] = f"{_finding_kinds(summary['findings'])} (see report.html)"
    rows["run folder"] = summary["out"]
    most = max(seed["steps"] for seed in seeds)
    up_to = f" to {most:,}" if summary.get("stopped_by") and most > summary["steps"] else ""
    steps = f"{summary['steps']:,}{up_to} steps{each}."
    return _table(f"Saved at {steps} It can be resumed." if summary["status"] == "saved" else f"Finished {steps}", rows)


def _time_text(seconds: Mapping[str, float]) -> str:
    total = sum(seconds[part] for part in PARTS)
    split = sorted(((seconds[part] / total, part) for part in PARTS if seconds[part] >= total / 200), reverse=True)
    overheads = " and ".join(f"{format_duration(seconds[part])} {part}" for part in OVERHEADS if seconds[part])
    return ", ".join(f"{part} {share:.0%}" for share, part in split) + (f"; besides, {overheads}" if overheads else "")


def _gpu_rows(gpus: Sequence[GpuSummary]) -> dict[str, str]:
    return {
        f"GPU {gpu['index']}": f"{format_size(gpu['memory_bytes'])} of its memory held"
        + ("" if gpu["busy"] is None else f", and busy {gpu['busy']:.0%} of the time")
        for gpu in gpus
    }


def _finding_kinds(findings: Sequence[Finding]) -> str:
    return ", ".join(dict.fromkeys(each["kind"] for each in findings))


def watch_text(summary: Mapping[str, Any]) -> str:
    rows = {"memory": f"{format_size(summary['memory']['measured_bytes'])} at most", **_gpu_rows(summary["gpus"])}
    rows["findings"] = _finding_kinds(summary["findings"]) or "none"
    rows["report"] = str(Path(summary["out"], "report.html"))
    return _table(f"The command ended with status {summary['exit_code']}, after {summary['restarts']} restarts.", rows)


def _aggregate_rows(result: Summary | EvalResult) -> dict[str, str]:
    rows = {}
    if cut := result["eval_cut"]:
        rows["cut short"] = f"{pluralize(cut, 'episode')} had not ended at eval.max_steps, so the return is partial"
    if result["eval_interval"]:
        low, high = map(format_score, result["eval_interval"])
        rows["over seeds"] = f"interquartile mean {format_score(result['eval_iqm'])}, 95% interval {low} to {high}"
    scores: Mapping[str, Any] = result
    if len(by_policy := result.get("policy_returns", {})) > 1:
        rows["by policy"] = ", ".join(f"{name} {format_score(score)}" for name, score in by_policy.items())
    for title, key in (("wins", "win_rate"), ("successes", "success_rate")):
        if scores.get(key) is not None:
            listed = ", ".join(f"{seed[key] or 0:.0%}" for seed in scores["seeds"])
            rows[title] = f"{scores[key]:.0%}" + (f" (by seed: {listed})" if len(result["seeds"]) > 1 else "")
    return rows


def eval_text(result: EvalResult) -> str:
    return "\n\n".join([_scores_text(result), *_cross_play_tables(result.get("cross_play"))])


def _cross_play_tables(table: CrossPlay | None) -> Iterator[str]:
    if table is None:
        return
    yield _table("The entrants of the cross-play:", {str(n): name for n, name in enumerate(table["entrants"], 1)})
    for side, returns in table["returns"].items():
        cells = [list(map(str, range(1, len(returns) + 1))), *(list(map(format_score, row)) for row in returns)]
        width = max(len(cell) for row in cells for cell in row)
        rows = {str(n or ""): "  ".join(cell.rjust(width) for cell in row) for n, row in enumerate(cells)}
        yield _table(f"The return of {side}, played by the row's entrant, with the column's in all other places:", rows)


def _scores_text(result: EvalResult) -> str:
    rows = {
        f"seed {seed['seed']}": f"{format_score(seed['eval_return'])} "
        f"(standard deviation {format_score(seed['return_std'])}), "
        f"{seed['episode_length']:,.0f} steps an episode, policy of step {seed['step']:,}"
        + (f", exploitability {format_score(seed['exploitability'])}" if "exploitability" in seed else "")
        for seed in result["seeds"]
    } | _aggregate_rows(result)
    if "opponent" in result:
        seats = {f"seat {seat['seat']}": _record_text(seat) for seat in result["seats"]}
        title = f"Against {result['opponent']}, over {result['games']:,} games, with 95% intervals:"
        rows.pop("wins")
        return _table(title, {"all seats": _record_text(result)} | seats | rows)
    return _table(
        f"Mean return {format_score(result['eval_return'])}, over {result['episodes']:,} episodes a seed.", rows
    )


def _record_text(record: EvalResult | SeatRecord) -> str:
    interval = " ({} to {})".format(*map(format_score, record["return_interval"])) if record["return_interval"] else ""
    wins = "{:.1%} wins ({:.1%} to {:.1%})".format(record["win_rate"] or 0, *record["win_interval"])
    return f"payoff {format_score(record['eval_return'])}{interval}, {wins}, {record['draw_rate']:.1%} draws"


def check_text(result: Mapping[str, Any]) -> str:
    rows = {
        **result["spaces"],
        "seeding": "repeats from its seed" if result["repeats"] else "does not repeat",
        "speed": f"{result['steps_per_second']:,.0f} steps/s, a step at a time",
    }
    if result["loop"] == "host":
        rows["memory"] = f"{format_size(result['memory']['copy_bytes'])} a copy"
        if shared := result["memory"].get("shared_bytes"):
            rows["memory"] += f", and {format_size(shared)} of files that all copies share"
    if result["random_return"] is not None:
        rows["random play"] = f"return {format_score(result['random_return'])}"
    lines = [_table(f"{result['env']} runs in the {result['loop']} loop.", rows)]
    lines += [f"Note: {note}" for note in result["notes"]]
    lines += [f"Problem ({finding['kind']}): {finding['message']}" for finding in result["findings"]]
    return "\n".join([*lines, "No problems found."] if result["ok"] else lines)


def outcome_text(outcome: Mapping[str, Any]) -> str:
    """How one run of a sweep ended."""
    if outcome["status"] != "finished":
        return f"{outcome['status']}. {outcome.get('error') or ''}".strip()
    return "finished" + ("" if outcome["eval_return"] is None else f", eval return {_return_text(outcome)}")


def _return_text(result: Mapping[str, Any]) -> str:
    return format_score(result["eval_return"]) + (" (cut short)" if result.get("eval_cut") else "")


def sweep_text(result: Mapping[str, Any]) -> str:
    rows = [("rank", "eval return", "steps", "settings", "folder")]
    for rank, run in enumerate(result["runs"], 1):
        scored = run["status"] == "finished" and run["eval_return"] is not None
        outcome = _return_text(run) if scored else run["status"]
        rows.append(
            (str(rank) if scored else "", outcome, f"{run['steps'] or 0:,}", run["label"], Path(run["out"]).name)
        )
    a, b, c, d, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"The runs in {result['out']}, the best first:"]
    lines += (f"  {row[0]:>{a}}  {row[1]:>{b}}  {row[2]:>{c}}  {row[3]:<{d}}  {row[4]}" for row in rows)
    if (held_out := result["held_out_return"]) is not None:
        lines.append(f"On held-out episodes, which did not rank it, the first scores {format_score(held_out)}.")
    return "\n".join(lines)


def doctor_text(result: DoctorResult) -> str:
    lines = [_table("This machine:", {check["name"]: check["found"] for check in result["checks"]})]
    for check in result["checks"]:
        if check["problem"]:
            lines += [f"Problem ({check['name']}): {check['problem']}", f"  Fix: {check['fix']}"]
    return "\n".join([*lines, "No problems found."] if result["ok"] else lines)


def _table(title: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in rows.items())])


def record_text(result: RecordResult) -> str:
    size = f"{pluralize(result['episodes'], 'episode')} of {pluralize(result['steps'], 'step')} in all"
    policy = f"The policy is that of seed {result['seed']} at step {result['step']:,}."
    return f"Wrote {result['out']}: {size}, with a mean return of {format_score(result['mean_return'])}. {policy}"


def export_text(result: ExportResult) -> str:
    sides = {"input": result["inputs"], "output": result["outputs"]}
    ports = [(side, name, port) for side, named in sides.items() for name, port in named.items()]
    width = max(len(name) for _, name, _ in ports)
    lines = [f"Wrote {result['file']}: seed {result['seed']} at step {result['step']:,}, checked against the policy."]
    for side, name, port in ports:
        lines.append(f"  {side:<6}  {name:<{width}}  {port['dtype']} [{', '.join(map(str, port['shape']))}]")
    return "\n".join(lines)
