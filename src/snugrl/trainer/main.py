"""The trainer process: reads one job, runs it, and reports to its parent as lines of JSON."""

from __future__ import annotations

import json
import os
from typing import Any

from snugrl.processes.faults import described
from snugrl.processes.process import Arrival
from snugrl.stopping import StopRequests


def main() -> None:
    arrival, stop = Arrival(), StopRequests()
    with stop.listening(), os.fdopen(arrival.descriptors[0], "w", buffering=1) as events:

        def emit(event: str, data: dict[str, Any]) -> None:
            events.write(json.dumps([event, data]) + "\n")

        try:
            from snugrl.trainer.job import Link

            result = arrival.job().run(Link(emit, arrival.beat, lambda: bool(stop.signals) or arrival.orders.retiring))
        except Exception as error:
            emit("error", described(error))
        else:
            emit("result", {"result": result, "signal": next(iter(stop.signals), None)})


if __name__ == "__main__":
    main()
