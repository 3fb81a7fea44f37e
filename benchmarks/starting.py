"""From the start of a process to its first write, against importing what the library is built on."""

import compileall
import subprocess
import sys
from pathlib import Path

import persistence
from benchmarks.harness import Stopwatch

FIRST_WRITE = """
from persistence import Keyring, Store
with Store.open("gateway.db", keyring=Keyring.from_file("gateway.keys", create=True)) as store:
    store.run(lambda uow: uow.outbox.enqueue("chat", "hello"))
"""
IMPORTS = "import sqlalchemy.orm, cryptography.hazmat.primitives.ciphers.aead; from pydantic import BaseModel"


def prepare(place: str) -> None:
    """The package has its bytecode, as an installed one does, and the store exists."""
    compileall.compile_dir(Path(persistence.__file__).parent, quiet=1)
    start(FIRST_WRITE, 1, place)


def start(program: str, count: int, place: str) -> float:
    with Stopwatch() as watch:
        for _ in range(count):
            subprocess.run([sys.executable, "-c", program], cwd=place, check=True)
    return count / watch.seconds
