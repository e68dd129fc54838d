"""Running qinfer as its users do, and watching the processes that it starts."""

import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
QINFER = [sys.executable, str(ROOT / "cli.py")]


def qinfer_command(*arguments, stdin=b""):
    done = subprocess.run([*QINFER, *map(str, arguments)], input=stdin, capture_output=True, timeout=600)
    return subprocess.CompletedProcess(done.args, done.returncode, done.stdout.decode(), done.stderr.decode())


def assert_one_error_line(done, words):
    assert done.returncode > 0
    assert done.stdout == ""
    assert re.fullmatch(rf"qinfer: error: .*{words}.*\n", done.stderr), done.stderr


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if is_alive(child) and "qinfer.worker" in " ".join(child.cmdline())]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
