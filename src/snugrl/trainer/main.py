"""The trainer process: reads one job, runs it, and reports to its parent as lines of JSON."""

from __future__ import annotations

import gc
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from snugrl.processes.faults import described
from snugrl.processes.process import Arrival
from snugrl.stopping import StopRequests


@contextmanager
def _lasting() -> Iterator[None]:
    """For imports. What they make is never garbage, and looking through it again and again slows every start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    arrival, stop = Arrival(), StopRequests()
    with stop.listening(), os.fdopen(arrival.descriptors[0], "w", buffering=1) as events:

        def emit(event: str, data: dict[str, Any]) -> None:
            events.write(json.dumps([event, data]) + "\n")

        try:
            with _lasting():
                from snugrl.trainer.job import Link, PlanJob, TrainJob

            job = arrival.job()
            if isinstance(job, PlanJob | TrainJob):
                with _lasting():
                    importlib.import_module("snugrl.trainer.training")
            result = job.run(Link(emit, arrival.beat, lambda: bool(stop.signals) or arrival.orders.retiring))
        except Exception as error:
            emit("error", described(error))
        else:
            emit("result", {"result": result, "signal": next(iter(stop.signals), None)})


if __name__ == "__main__":
    main()
