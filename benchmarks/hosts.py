"""Workers on loopback, or on hosts of their own: network namespaces around a private switch.

Nothing of the machine's own network is touched, and all is gone with the processes that hold it.
"""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

_PORT = 29500


def can_make_hosts() -> bool:
    """It takes Linux's tools for it, and the rights of an administrator."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "tc"))):
        return False
    trial = "ip link add name one type veth peer name two && ip link add name switch type bridge"
    return not subprocess.run(
        ["unshare", "--net", "sh", "-c", trial], capture_output=True
    ).returncode


class Hosts:
    """`count` of them, within `with`."""

    def __init__(self, count: int) -> None:
        self.count, self._stack = count, ExitStack()

    def __enter__(self) -> "Hosts":
        with ExitStack() as stack:
            self._switch, *self._hosts = (
                stack.enter_context(_namespace()) for _ in range(self.count + 1)
            )
            _run(self._switch, "ip link add name switch up type bridge")
            for rank, host in enumerate(self._hosts):
                _run(
                    self._switch,
                    f"ip link add name port{rank} type veth peer name eth0 netns {host}",
                )
                _run(self._switch, f"ip link set port{rank} master switch up")
                _run(host, f"ip address add {_address(rank)}/24 dev eth0")
                _run(host, "ip link set eth0 up")
                _run(host, "ip link set lo up")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def limit(self, bits_a_second: float) -> None:
        """What each host sends."""
        for host in self._hosts:
            shape = f"rate {bits_a_second:.0f}bit burst 128kb latency 2s"
            _run(host, f"tc qdisc replace dev eth0 root tbf {shape}")

    def connect(self, rank: int, *, is_connected: bool) -> None:
        """Take a host off the switch, where its packets vanish without a word, or put it back."""
        _run(
            self._switch,
            f"ip link set port{rank} {'master switch' if is_connected else 'nomaster'}",
        )

    def workers(self, arguments: Sequence[Any], **options: Any) -> Any:
        """Within `with`, a Python process on each."""
        job = {"MASTER_ADDR": _address(0), "MASTER_PORT": str(_PORT), "GLOO_SOCKET_IFNAME": "eth0"}
        return _workers(list(map(_inside, self._hosts)), job, arguments, options)


def local_workers(count: int, arguments: Sequence[Any], **options: Any) -> Any:
    """The same on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    return _workers([[]] * count, job | {"GLOO_SOCKET_IFNAME": "lo"}, arguments, options)


@contextmanager
def _workers(
    prefixes: Sequence[Sequence[str]], job: dict[str, str], arguments: Sequence[Any], options: Any
) -> Iterator[list[subprocess.Popen[str]]]:
    job = {**os.environ, **job, "WORLD_SIZE": str(len(prefixes)), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        workers = []
        for rank, prefix in enumerate(prefixes):
            command, own = [*prefix, sys.executable, *map(str, arguments)], {"RANK": str(rank)}
            workers.append(
                stack.enter_context(subprocess.Popen(command, env=job | own, text=True, **options))
            )
            stack.callback(workers[-1].kill)
        yield workers


@contextmanager
def _namespace() -> Iterator[int]:
    """The id of a process in a new one. It ends when its input does, so also at our own death."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise PermissionError("cannot make a network namespace")
        yield holder.pid


def _inside(namespace: int) -> list[str]:
    return ["nsenter", f"--target={namespace}", "--net"]


def _run(namespace: int, command: str) -> None:
    subprocess.run([*_inside(namespace), *command.split()], check=True)


def _address(rank: int) -> str:
    return f"192.0.2.{rank + 1}"
