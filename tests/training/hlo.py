"""Reads the optimised HLO of a compiled program."""

import re
from typing import NamedTuple

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_TRANSFERS = {"infeed", "outfeed", "send", "recv", "copy-start"}


class Instruction(NamedTuple):
    shape: str
    kind: str
    rest: str

    @property
    def called(self):
        found = re.findall(r"(?:body|condition|to_apply|\w+_computations?)=(\{.*?\}|%[\w.-]+)", self.rest)
        return re.findall(r"%([\w.-]+)", " ".join(found)) if self.kind in ("while", "call", "conditional") else []

    @property
    def trips(self):
        """Of a loop whose length the compiler knows."""
        return int(found[1]) if (found := re.search(r'"known_trip_count":\{"n":"(\d+)"', self.rest)) else None


class Module:
    def __init__(self, program):
        self.computations = {}
        for entry, name, body in re.findall(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", program.as_text(), re.M | re.S):
            found = re.findall(r"^ +(?:ROOT )?%[\w.-]+ = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)$", body, re.M)
            self.computations["entry" if entry else name] = [Instruction(*each) for each in found]

    def executed(self, name="entry", times=1, depth=0):
        """Each instruction, how often it runs, and in how many loops it is. A loop of unknown length counts once."""
        for each in self.computations[name]:
            yield each, times, depth
            for called in each.called:
                loops = each.kind == "while"
                if not (loops and each.trips and f"condition=%{called}" in each.rest):
                    yield from self.executed(called, times * ((loops and each.trips) or 1), depth + loops)

    def kernels(self, depth=0):
        """The launches within at least so many loops."""
        return self._count(depth, lambda each: not each.called and each.kind not in _NO_KERNEL)

    def waits(self, depth=0):
        """How often the host waits for a flag from the GPU: at each branch, and in each loop of unknown length."""
        return self._count(depth, lambda each: each.kind in ("conditional", "while") and not each.trips)

    def _count(self, depth, counts):
        return sum(times for each, times, loops in self.executed() if loops >= depth and counts(each))

    def transfers_in_loops(self):
        return [
            each
            for each, _, depth in self.executed()
            if depth and (each.kind in _TRANSFERS or re.search(r'custom_call_target="[^"]*(callback|Host)', each.rest))
        ]
