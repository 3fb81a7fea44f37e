"""Runs a storm in a process of its own, on a disk that can be made full."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from torture import disk


def run(kind: str, kills: int, seed: int, token_check: bool = True) -> dict:
    with TemporaryDirectory(prefix="persistence-torture-") as name:
        folder = Path(name).resolve()
        (folder / "disk").mkdir()
        for one in folder, folder / "disk":
            one.chmod(0o755)  # PostgreSQL may run as another user.
        env = {"LD_PRELOAD": disk.build(folder), "DISK": folder / "disk", "DISK_FULL": folder / "full"}
        line = [sys.executable, "-m", "torture.storm", json.dumps([kind, kills, seed, token_check])]
        return json.loads(subprocess.check_output(line, env=os.environ | env, cwd=Path(__file__).parent.parent))
