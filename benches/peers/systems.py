"""The systems that are compared: how each is installed, which settings it may have, and one run."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PEERS = Path.home() / ".cache" / "weftline-peers"
KIB, MIB = 1 << 10, 1 << 20
WEFT_TESTS = {
    "latency": "tag_lat",
    "write": "write_lat",
    "read": "read_lat",
    "atomic": "atomic_lat",
}


class Failure(Exception):
    """One sentence on what went wrong."""


class Hang(Failure):
    """A command took too long."""


class Job(NamedTuple):
    """One run, the same for every system. `test` is one of those in measure.h."""

    transport: str
    test: str
    size: int
    iterations: int

    @property
    def is_latency(self) -> bool:
        return self.test in WEFT_TESTS


class Figure(NamedTuple):
    """Microseconds with their 99.9th percentile, or messages a second."""

    value: float
    tail: float | None = None


class Device(NamedTuple):
    """A Soft-RoCE device, with an IPv4 address of this host and that address's GID index."""

    name: str
    gid: int
    address: str


Runner = Callable[[Job], Figure]
Settings = dict[str, Runner]
Environment = Mapping[str, str]
# A driver's variant, and its environment.
Choice = tuple[str, Environment]
# UCX's default way to hook mmap adds almost half a second to every start.
QUICK_START = {"UCX_MEM_MMAP_HOOK_MODE": "reloc"}


def run(command: Sequence[object], env: Environment | None = None, seconds: float = 60) -> str:
    """Returns what the command printed. It and its children are ended if it takes too long."""
    words = [str(word) for word in command]
    name, pipe = Path(words[0]).name, subprocess.PIPE
    try:
        process = subprocess.Popen(
            words,
            env={**os.environ, **(env or {})},
            stdout=pipe,
            stderr=pipe,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise Failure(f"cannot run {words[0]} ({error.strerror}); install it") from None
    try:
        output, errors = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Hang(f"{name} took more than {seconds} seconds") from None
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if process.returncode:
        last_words = " ".join((errors or output).split())[-300:]
        raise Failure(f"{name} ended with status {process.returncode}: {last_words}")
    return output


def say(text: str) -> None:
    print("compare:", "".join(c if c.isprintable() else "?" for c in text), file=sys.stderr)


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def install() -> None:
    """Installs the peers if they are missing, and builds the drivers that are out of date."""
    lib = PEERS / "lib"
    if not ((lib / "libucp.so").exists() and (lib / "libfabric.so.1").exists()):
        say(f"installing UCX and libfabric from conda-forge into {PEERS}")
        create = ["micromamba", "create", "-qy", "-p", PEERS, "--override-channels"]
        run([*create, "-c", "conda-forge", "ucx=1.22", "libfabric=2.6"], seconds=900)
    if not Path("/usr/include/rdma/fabric.h").exists():
        raise Failure("libfabric's headers are missing; install the package libfabric-dev")
    drivers: dict[str, list[object]] = {
        "floor": [],
        "fabric": [lib / "libfabric.so.1"],
        "ucp": ["-isystem", PEERS / "include", lib / "libucp.so", lib / "libucs.so"],
    }
    drivers |= {f"{name}-stalls": drivers[name] for name in ("fabric", "ucp")}
    changed = max(source.stat().st_mtime for source in HERE.glob("*.[ch]"))
    (PEERS / "drivers").mkdir(exist_ok=True)
    for name, flags in drivers.items():
        binary = PEERS / "drivers" / name
        if not binary.exists() or binary.stat().st_mtime < changed:
            run(
                [
                    "gcc",
                    "-O3",
                    "-Wall",
                    "-pthread",
                    "-o",
                    binary,
                    HERE / f"{name}.c",
                    *flags,
                    f"-Wl,-rpath,{lib}",
                ]
            )


def find_device() -> Device | None:
    """The first active Soft-RoCE device that has an IPv4 address."""
    for device in sorted(Path("/sys/class/infiniband").glob("*")):
        port = device / "ports" / "1"
        is_rxe = (device / "node_desc").read_text().strip() == "rxe"
        if not is_rxe or "ACTIVE" not in (port / "state").read_text():
            continue
        for index in range(8):
            gid = bytes.fromhex((port / "gids" / str(index)).read_text().replace(":", ""))
            if gid[:12] == bytes(10) + b"\xff\xff":
                return Device(device.name, index, socket.inet_ntoa(gid[12:]))
    return None


def cpus() -> list[int]:
    """The server's CPU and the client's, as the drivers choose them."""
    return sorted(os.sched_getaffinity(0))[:2]


def depths(job: Job) -> list[tuple[int, int]]:
    """The sends in flight and the receives posted that a stream may have.

    Touched messages each have a buffer, so there a short queue, which stays in cache, may win.
    """
    if job.test == "touch":
        return [(4, 4), (16, 16)] if job.size < MIB else [(2, 2), (4, 4)]
    return [(min(128, 64 * MIB // job.size), 512 if job.size <= 8 * KIB else 128)]


def drive(driver: str, variant: str, env: Environment, depth: tuple[int, int], job: Job) -> Figure:
    command = [PEERS / "drivers" / driver, variant, job.test, job.size, job.iterations, *depth]
    output = run(command, {**QUICK_START, **env})
    try:
        return Figure(*map(float, output.splitlines()[-1].split()))
    except (IndexError, TypeError, ValueError):
        raise Failure(f"{driver} printed no figure, but: {output[-200:]}") from None


def driven(driver: str, job: Job, choices: Sequence[Choice]) -> Settings:
    """Each choice of variant and environment at each depth; for small messages, paced as well."""
    paces: list[Environment] = [{}]
    if job.test == "stream" and job.size <= 8 * KIB:
        paces.append({"PACED": "1"})
    settings: Settings = {}
    for variant, choice in choices:
        for depth in depths(job):
            for pace in paces:
                env = {**choice, **pace}
                words = [variant, *(f"{key}={value}" for key, value in env.items())]
                words += [] if job.is_latency else [f"depths {depth[0]}/{depth[1]}"]
                settings[" ".join(words)] = partial(drive, driver, variant, env, depth)
    return settings


def ucx_choices(job: Job, device: Device | None) -> list[Choice]:
    large = job.size > 8 * KIB
    eager, rendezvous = {"UCX_RNDV_THRESH": "inf"}, {"UCX_RNDV_THRESH": "8K"}
    choices: list[Choice]
    if device:
        rc = {"UCX_TLS": "rc_v,ud_v", "UCX_NET_DEVICES": f"{device.name}:1"}
        rc["UCX_IB_GID_INDEX"] = str(device.gid)
        choices = [("allocated", env) for env in ([rc, rc | eager] if large else [rc])]
    elif job.transport == "tcp":
        tcp = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        segment = f"{min(job.size, MIB) // KIB + 1}K"
        wide = tcp | {"UCX_TCP_TX_SEG_SIZE": segment, "UCX_TCP_RX_SEG_SIZE": segment}
        extra = [wide, wide | eager, wide | rendezvous] if large else []
        choices = [("allocated", env) for env in [tcp, *extra]]
    else:
        every, posix = {"UCX_TLS": "sm,self"}, {"UCX_TLS": "posix,self"}
        choices = [("allocated", every), ("allocated", posix)]
        if not large and job.test not in ("write", "read"):
            # The older protocols, which have no writes or reads.
            choices.append(("allocated", every | {"UCX_PROTO_ENABLE": "n"}))
        if large:
            wide = posix | eager | {"UCX_POSIX_SEG_SIZE": "33K", "UCX_POSIX_FIFO_SIZE": "64"}
            choices += [("allocated", posix | rendezvous), ("allocated", wide), ("heap", every)]
    return choices


def ucx(job: Job, device: Device | None) -> Settings:
    return driven("ucp", job, ucx_choices(job, device))


def libfabric_choices(job: Job, device: Device | None) -> list[Choice]:
    choices: list[Choice]
    if device:
        # Its default queues are larger than Soft-RoCE allows.
        choices = [("verbs;ofi_rxm", {"FABRIC_NODE": device.address, "FI_UNIVERSE_SIZE": "4"})]
    elif job.transport == "tcp":
        tcp = {"FABRIC_NODE": "127.0.0.1"}
        # The tcp provider has atomics only under rxm.
        choices = [("tcp;ofi_rxm" if job.test == "atomic" else "tcp", tcp)]
        if job.size > 8 * KIB:
            choices.append(("tcp", tcp | {"FI_TCP_PREFETCH_RBUF_SIZE": "0"}))
    else:
        choices = [("shm", {})]
        if job.size > 4 * KIB:
            choices.append(("shm", {"FI_SHM_DISABLE_CMA": "1"}))
    return choices


def libfabric(job: Job, device: Device | None) -> Settings:
    return driven("fabric", job, libfabric_choices(job, device))


def perftest(device: Device, job: Job) -> Figure:
    name = {"latency": "send_lat", "stream": "send_bw"}.get(job.test, f"{job.test}_lat")
    if not shutil.which(f"ib_{name}"):
        raise Failure(f"ib_{name} is missing; install the package perftest")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"ib_{name}", "-d", device.name, "-x", device.gid, "-F", "-p", port]
    flags += ["-n", max(job.iterations, 5), *([] if job.test == "atomic" else ["-s", job.size])]
    server_line, client_line = (["taskset", "-c", str(cpu), *map(str, flags)] for cpu in cpus())
    with subprocess.Popen(server_line, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not run(["ss", "-Hltn", f"sport = :{port}"]):
                time.sleep(0.1)
            lines = run([*client_line, "127.0.0.1"]).splitlines()
        finally:
            server.kill()
    cells = next(lines[at + 1] for at, line in enumerate(lines) if "#bytes" in line).split()
    return (
        Figure(float(cells[4]), float(cells[8]))
        if job.is_latency
        else Figure(float(cells[4]) * 1e6)
    )


def bare(job: Job, device: Device | None) -> Settings:
    if device:
        return {} if job.test == "touch" else {"perftest": partial(perftest, device)}
    if job.transport == "tcp":
        applies = job.test == "latency" or (not job.is_latency and job.size > 8)
    else:
        applies = (
            job.size <= 8 if job.test == "latency" else job.test == "stream" and job.size >= MIB
        )
    return {"floor.c": partial(drive, "floor", job.transport, {}, (1, 1))} if applies else {}


def run_weft(binary: Path, flags: Sequence[object], job: Job) -> Figure:
    with tempfile.NamedTemporaryFile() as report:
        command = [
            binary,
            WEFT_TESTS.get(job.test, "tag_bw"),
            "--local",
            "--transport",
            job.transport,
        ]
        command += ["--cores", ",".join(map(str, cpus())), "--out_json_file", report.name]
        run([*command, "-s", job.size, "-n", job.iterations, *flags])
        results = json.loads(Path(report.name).read_text())["results"]
    if job.is_latency:
        return Figure(results["t_typical"], results["percentile_99.9"])
    return Figure(results["MsgRate"] * 1e6)


def weft(binary: Path, job: Job, device: Device | None) -> Settings:
    """Its defaults; on touched rows, the same choice of depths as the peers."""
    where = ["-d", device.name] if device else []
    if job.test != "touch":
        return {"defaults": partial(run_weft, binary, where)}
    lines = [f"--touch -t {tx} -r {rx}" for tx, rx in depths(job)]
    return {line: partial(run_weft, binary, where + line.split()) for line in lines}
