"""Two hosts on one machine: network namespaces that are joined by a cable. It needs root and iproute2."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import environment

ADDRESSES = ("10.77.0.1", "10.77.0.2")
PORT = 29500


def require_root() -> None:
    if os.geteuid() or not shutil.which("ip"):
        sys.exit("error: making network namespaces needs root and the `ip` command from iproute2")


@contextmanager
def hosts(megabits: int | None = None) -> Iterator[list[list[str]]]:
    """For each host, the words that start a command on it. They reach each other, at this rate, and nothing else."""
    names = [f"tch-dtensor-{os.getpid()}-{host}" for host in range(2)]
    with ExitStack() as stack:
        for name in names:
            environment.run("ip", "netns", "add", name)
            stack.callback(environment.run, "ip", "netns", "delete", name)
        environment.run(
            "ip", "link", "add", "eth0", "netns", names[0], "type", "veth", "peer", "eth0", "netns", names[1]
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            environment.run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                environment.run("ip", "-n", name, "link", "set", interface, "up")
            if megabits:
                limit = ("tbf", "rate", f"{megabits}mbit", "burst", "1mb", "latency", "100ms")
                environment.run("tc", "-n", name, "qdisc", "add", "dev", "eth0", "root", *limit)
        yield [["ip", "netns", "exec", name] for name in names]


def as_rank(rank: int, ranks: int, port: int = PORT) -> list[str]:
    """The words that start a program as this rank of a job whose store is on the first host."""
    return ["env", f"RANK={rank}", f"WORLD_SIZE={ranks}", f"MASTER_ADDR={ADDRESSES[0]}", f"MASTER_PORT={port}"]
