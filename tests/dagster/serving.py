"""Real servers on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests import needs
from tests.building import command

PATIENCE = 240


def eventually(condition, pause=0.5):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def ui(*flags, cwd, **variables):
    """`tile-assets ui`. At the end it is killed with all its children, as a power cut would."""
    port, environment = free_port(), os.environ | {"TILE_ASSETS_SETTLE_SECONDS": "1"} | variables
    with subprocess.Popen(
        command("ui", *flags, "--port", port), env=environment, cwd=cwd
    ) as server:
        try:
            eventually(lambda: server.poll() is not None or _answers(port))
            assert server.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(psutil.NoSuchProcess):
                family = [top := psutil.Process(server.pid), *top.children(recursive=True)]
                for action in (signal.SIGSTOP, signal.SIGKILL):  # So that none sees another go.
                    for process in family:
                        with suppress(psutil.NoSuchProcess):
                            process.send_signal(action)


@contextmanager
def postgres():
    """The URL of an empty database."""
    needs.extra("dagster_postgres")
    programs = Path(
        needs.program(*map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), "initdb")
    ).parent
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # It refuses to run as root.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        create = [programs / "initdb", "-D", "data", "-U", "tests", "-A", "trust", "--no-sync"]
        subprocess.run(create, check=True, **options)
        serve = [
            programs / "postgres",
            "-D",
            "data",
            "-F",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            *("-c", "timezone=America/New_York"),
            "-k",
            "",
        ]
        with subprocess.Popen(serve, **options) as server:
            try:
                ask = [programs / "pg_isready", "-h", "127.0.0.1", "-p", str(port), "-U", "tests"]
                eventually(lambda: subprocess.run(ask, **options).returncode == 0)
                yield f"postgresql+psycopg2://tests@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGQUIT)
