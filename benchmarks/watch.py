"""Runs `snugrl watch` on Stable-Baselines3 and RLlib, in the peers' environment, with leaks and hangs planted.

python benchmarks/watch.py [ROW ...]
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from memory import MIB
from speed import HERE, OFFLINE, end_session, install_peer, peer_python
from unattended import main

SCRIPT = HERE / "peers" / "watched.py"
WAITING_LINE = next(n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if line.endswith("# It waits here."))


def start(out: Path, options: list, *script: object) -> subprocess.Popen:
    command = [
        OFFLINE,
        sys.executable,
        "-m",
        "snugrl",
        "watch",
        "--out",
        out,
        *options,
        "--",
        peer_python("sb3"),
        SCRIPT,
        *script,
    ]
    log, home = out.with_suffix(".log").open("w"), {"HOME": str(out.parent)}
    return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | home, start_new_session=True)


def summary_of(out: Path) -> dict:
    path = out / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {"findings": []}


def leaking_worker(out: Path) -> tuple[bool, str]:
    status, findings = start(out, [], "sb3", out.with_name("pid")).wait(), summary_of(out)["findings"]
    named = [(each["kind"], each["pid"]) for each in findings] == [("leak", int(out.with_name("pid").read_text()))]
    return status == 0 and named, " ".join(each["message"] for each in findings)


def healthy(out: Path) -> tuple[bool, str]:
    outs = {name: out.with_name(name) for name in ("sb3", "replay")}
    statuses = [start(folder, ["--stall", "10"], name).wait() for name, folder in outs.items()]
    findings = [each for folder in outs.values() for each in summary_of(folder)["findings"]]
    return not any(statuses) and not findings, str(findings or "no finding")


def hang(out: Path) -> tuple[bool, str]:
    process, began = start(out, ["--stall", "40"], "rllib"), time.monotonic()
    try:
        while process.poll() is None and time.monotonic() - began < 300 and not summary_of(out)["findings"]:
            time.sleep(1)
        findings, seconds = summary_of(out)["findings"], time.monotonic() - began
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    finally:
        end_session(process)
    passed = [each["kind"] for each in findings] == ["hang"] and f"watched.py:{WAITING_LINE}" in findings[0]["message"]
    return passed, f"after {seconds:.0f} s: {' '.join(each['message'] for each in findings)[:3000]}"


def restarts(out: Path) -> tuple[bool, str]:
    saved = out.with_name("model.zip")
    again = f"{peer_python('sb3')} {SCRIPT} resumable {saved}"
    status = start(out, ["--memory", "550MiB", "--restart-with", again], "resumable", saved).wait()
    summary = summary_of(out)
    peak = summary["memory"]["measured_bytes"] / MIB
    passed = status == 0 and summary["restarts"] > 0 and peak <= 550
    return passed, f"exit {status}, {summary['restarts']} restarts, peak {peak:.0f} MiB of 550"


if __name__ == "__main__":
    install_peer("sb3")
    sys.exit(main({"leaking-worker": leaking_worker, "healthy": healthy, "hang": hang, "restarts": restarts}, __doc__))
