"""Moves a gateway from the bncr bridge's JSON state file to a store, and back until cutover."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from persistence import files
from persistence.core.inputs import Record, flag
from persistence.errors import Conflict, InvalidInput, StateConflict, StoreUnavailable
from persistence.ops.legacy import reading
from persistence.ops.legacy.exporting import Export
from persistence.ops.legacy.format import DRIFT, RECEIVED, SENT, SHAPES, Json
from persistence.ops.legacy.importing import Import
from persistence.ops.legacy.notes import Notes
from persistence.store import Store
from persistence.unit_of_work import UnitOfWork

__all__ = ["ExportReport", "ImportReport", "cut_over", "export_file", "import_file"]

_MOST_SHOWN = 20


class ImportReport(Record):
    """Entries by section: those that were new, and those that the store had. Each of `skipped` says where and why."""

    sha256: str
    repeated: bool = False
    imported: dict[str, int] = {}  # noqa: RUF012
    known: dict[str, int] = {}  # noqa: RUF012
    skipped: list[str] = []  # noqa: RUF012
    unknown_keys: list[str] = []  # noqa: RUF012


class ExportReport(Record):
    """Entries by section: those that were written, and those that the file has no way to say."""

    sha256: str
    exported: dict[str, int]
    left_out: dict[str, int]


def import_file(store: Store, path: str | os.PathLike[str], *, skip_bad: bool = False) -> ImportReport:
    """Import all of it in one transaction. A file that was imported or exported before changes nothing."""
    source = files.absolute(path)
    data = reading.read(source)
    file, digest = reading.parse(data, source), sha256(data).hexdigest()
    with _editing(store) as (uow, notes):
        if digest in notes.digests:
            return ImportReport(sha256=digest, repeated=True)
        _refuse_after_cutover(notes)
        if file.problems and not flag(skip_bad, "skip_bad"):
            raise InvalidInput(
                f"{source} has {len(file.problems)} bad entries, so nothing was imported. Mend them, or leave them "
                f"out with --skip-bad. {' '.join(file.problems[:_MOST_SHOWN])}"
            )
        if notes.digests:  # The old program has run since, and may have sent what is pending here.
            uow.outbox.mark_all_uncertain()
        job = Import(uow, file)
        job.run(notes)
        notes.digests, notes.last = [*notes.digests, digest], digest
        notes.partial += [digest] if file.problems else []
        notes.save(uow)
    return ImportReport(
        sha256=digest,
        imported=dict(job.added),
        known={name: rest for name, count in _counts(file.sections).items() if (rest := count - job.added[name])},
        skipped=file.problems,
        unknown_keys=[name for name in file.frame if name not in (*SHAPES, DRIFT)],
    )


def export_file(store: Store, path: str | os.PathLike[str], *, overwrite: bool = False) -> ExportReport:
    """Write the store's state all at once. A file that holds what the store lacks is replaced only with `overwrite`."""
    target = files.absolute(path)
    with store.read() as uow:
        export = Export(uow)
        content = export.file(Notes.load(uow))
    # Half of a surrogate pair becomes a JSON escape.
    data = (json.dumps(content, ensure_ascii=False, indent=2) + "\n").encode(errors="backslashreplace")
    digest = sha256(data).hexdigest()
    # First, so that the file is known as ours even if this process stops right after writing it.
    with _editing(store) as (uow, notes):
        _check_target(notes, target, flag(overwrite, "overwrite"))
        notes.digests = list(dict.fromkeys([*notes.digests, digest]))
        notes.save(uow)
    with _editing(store) as (uow, notes):
        _check_target(notes, target, overwrite)
        with _writing(target):
            files.make_folder(target.parent)
            files.write_whole(target, data)
        notes.last = digest
        notes.save(uow)
    return ExportReport(sha256=digest, exported=_counts(content), left_out=dict(export.left_out))


def cut_over(store: Store, path: str | os.PathLike[str]) -> Path:
    """Rename the file aside, and end import and export for good. Returns its new path. It can be repeated."""
    file = files.absolute(path)
    with _editing(store) as (uow, notes):
        if notes.last is None:
            raise StateConflict("This store has imported no state file. Run `persistence legacy import` first.")
        aside = file.with_name(f"{file.name}.{notes.last[:8]}.migrated")
        if file.exists() or not (notes.cut_over or aside.exists()):
            if _digest(file) != notes.last:
                advice = "Stop the old program, and move the file away." if notes.cut_over else "Import it, or export."
                raise Conflict(f"{file} is not as it was last imported or exported, and was left as it is. {advice}")
            with _writing(file):
                file.replace(aside)
                files.sync_folder(file.parent)
        Notes(digests=notes.digests, last=notes.last, cut_over=True).save(uow)
    return aside


@contextmanager
def _editing(store: Store) -> Iterator[tuple[UnitOfWork, Notes]]:
    with store.unit_of_work() as uow:
        uow._tx.lock("legacy file")
        yield uow, Notes.load(uow)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(f"Cannot write {path}: {error.strerror}. Check the path and the disk.") from None


def _check_target(notes: Notes, target: Path, overwrite: bool) -> None:
    _refuse_after_cutover(notes)
    if target.exists() and not overwrite and _digest(target) not in set(notes.digests) - set(notes.partial):
        raise Conflict(
            f"{target} holds entries that were not imported, and was left as it is. "
            "Import it first, name another file, or replace it with --yes."
        )


def _refuse_after_cutover(notes: Notes) -> None:
    if notes.cut_over:
        raise StateConflict("This store has been cut over, so it has no state file any more.")


def _digest(path: Path) -> str:
    return sha256(reading.read(path)).hexdigest()


def _counts(sections: Json) -> dict[str, int]:
    lists = {name: entries for name, entries in sections.items() if name in SHAPES and entries}
    return {
        name: sum(len(bucket["entries"]) for bucket in entries) if name in (*RECEIVED, *SENT) else len(entries)
        for name, entries in lists.items()
    }
