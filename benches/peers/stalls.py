"""A small message's latency under load, for all three systems. stalls.h describes one turn.

Each turn is a new process, so a peer that crashes or hangs loses only that row. A short trial of
each of a peer's settings picks the one with the lowest 99.9th percentile for the row.
"""

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import systems
from systems import MIB, Choice, Environment, Failure, Hang, Job, rounded, say

SYSTEMS = ("weft", "UCX", "libfabric")
LOADS = {
    "alone": "alone",
    "same": "1 MiB stream, same link",
    "other": "1 MiB stream, other peer",
    "visitors": "peers connect and die",
}
STREAMS = ("same", "other")
TURN_MS = 200
# How long a run may take beyond its turn.
PATIENCE_SECONDS = 5


class Case(NamedTuple):
    transport: str
    load: str
    milliseconds: int


class Turn(NamedTuple):
    """Microseconds, then a count, then the stream's MiB/s."""

    median: float
    tail: float
    worst: float
    trips: float
    bandwidth: float


Runner = Callable[[Case], Turn]


@dataclass
class Result:
    setting: str
    turns: list[Turn] = field(default_factory=list)
    # "hung" or "crashed", if a turn did.
    failure: str | None = None

    def typical(self) -> Turn:
        return Turn(*map(statistics.median, zip(*self.turns, strict=True)))

    def as_json(self) -> dict[str, object]:
        figures = self.typical()._asdict() if self.turns else {}
        return {**figures, "setting": self.setting, "failure": self.failure}


def take_turn(command: Sequence[object], env: Environment, case: Case) -> Turn:
    output = systems.run(command, env, PATIENCE_SECONDS + case.milliseconds // 1000)
    try:
        return Turn(*map(float, output.splitlines()[-1].split()))
    except (IndexError, TypeError, ValueError):
        raise Failure(f"{command[0]} printed no figures; build it from this tree") from None


def run_gauge(gauge: Path, case: Case) -> Turn:
    env = {"WEFT_BENCH_TURN": f"{case.load} {case.milliseconds}"}
    return take_turn([gauge, "stalls", case.transport], env, case)


def drive(driver: str, choice: Choice, case: Case) -> Turn:
    (variant, env), files = choice, f"weftline-stalls-{os.getpid()}"
    command = [systems.PEERS / "drivers" / driver, variant, case.load, case.milliseconds]
    try:
        return take_turn(command, {**systems.QUICK_START, "FABRIC_FILES": files, **env}, case)
    finally:
        for file in Path("/dev/shm").glob(f"{files}-*"):
            file.unlink(missing_ok=True)


def settings(driver: str, choices: Sequence[Choice]) -> dict[str, Runner]:
    def title(variant: str, env: Environment) -> str:
        return " ".join([variant, *(f"{key}={value}" for key, value in env.items())])

    return {title(*choice): partial(drive, driver, choice) for choice in choices}


def best_setting(name: str, runners: dict[str, Runner], case: Case) -> str:
    """If all fail it is the first, whose failure the table then shows."""
    trial, tails = case._replace(milliseconds=case.milliseconds // 2 + 1), {}
    for setting, runner in runners.items() if len(runners) > 1 else ():
        try:
            tails[setting] = runner(trial).tail
        except Failure as failure:
            say(f"{name} failed with {setting}: {failure}")
    return min(tails, key=lambda setting: tails[setting], default=next(iter(runners)))


def measure(case: Case, gauge: Path, rounds: int) -> dict[str, Result]:
    """A peer that fails is reported, and keeps the figures that it has."""
    job = Job(case.transport, "latency", MIB if case.load in STREAMS else 8, 1)
    runners: dict[str, dict[str, Runner]] = {
        "weft": {"defaults": partial(run_gauge, gauge)},
        "UCX": settings("ucp-stalls", systems.ucx_choices(job, None)),
        "libfabric": settings("fabric-stalls", systems.libfabric_choices(job, None)),
    }
    results = {name: Result(best_setting(name, runners[name], case)) for name in SYSTEMS}
    for _ in range(rounds):
        for name, result in results.items():
            if result.failure:
                continue
            try:
                result.turns.append(runners[name][result.setting](case))
            except Failure as failure:
                if name == "weft":
                    raise
                say(f"{name} failed, and sits out this row's remaining rounds: {failure}")
                result.failure = "hung" if isinstance(failure, Hang) else "crashed"
    return results


def rows(case: Case, results: dict[str, Result]) -> Iterator[list[str]]:
    """The latency, whose lead is that of the 99.9th percentile, and what must be read beside it."""
    turns = {name: result.typical() for name, result in results.items() if result.turns}

    def cells(text: Callable[[Turn], str], cost: Callable[[Turn], float]) -> Iterator[str]:
        for name, result in results.items():
            words = [text(turns[name]) if name in turns else None, result.failure]
            yield ", then ".join(filter(None, words))
        peers = [cost(turn) for name, turn in turns.items() if name != "weft"]
        yield f"{min(peers) / cost(turns['weft']):.2f}" if peers else "-"

    latency = cells(lambda it: f"{rounded(it.median)} ({rounded(it.tail)})", lambda it: it.tail)
    yield [case.transport, LOADS[case.load], "µs (99.9%)", *latency]
    if case.load in STREAMS:
        # A stream may be starved of every message.
        speed = cells(lambda it: rounded(it.bandwidth), lambda it: 1 / max(it.bandwidth, 1))
        yield [case.transport, "the stream", "MiB/s", *speed]
    if case.load == "visitors":
        # Ten visits can delay too few trips to move a percentile.
        worst = cells(lambda it: rounded(it.worst), lambda it: it.worst)
        yield [case.transport, "the worst trip", "µs", *worst]
