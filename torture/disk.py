"""Builds `disk.c`, and reads what it has kept."""

import stat
import subprocess
from pathlib import Path


def build(folder: Path) -> Path:
    library = folder / "disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("disk.c")], check=True)
    return library


def rebuild(synced: Path, inode: int, into: Path) -> None:
    """A folder as a power loss would leave it. A name that was synced before its file was leads to an empty one."""
    into.mkdir()
    for line in _content(synced, inode).decode().splitlines():
        child, mode, name = line.split(" ", 2)
        if stat.S_ISDIR(int(mode, 8)):
            rebuild(synced, int(child), into / name)
        else:
            (into / name).write_bytes(_content(synced, int(child)))
            (into / name).chmod(stat.S_IMODE(int(mode, 8)))


def _content(synced: Path, inode: int) -> bytes:
    file = synced / str(inode)
    return file.read_bytes() if file.exists() else b""
