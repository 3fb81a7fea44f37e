"""An Alembic plugin: an application's autogenerate must not drop the store.

Alembic loads it while it is itself only half imported.
"""

from typing import TYPE_CHECKING

from alembic.util import CommandError, DispatchPriority, PriorityDispatchResult

from persistence.core.tables import VERSION_TABLE

if TYPE_CHECKING:
    from alembic.operations.ops import UpgradeOps
    from alembic.runtime.plugins import Plugin


def setup(plugin: "Plugin") -> None:
    plugin.add_autogenerate_comparator(_refuse_to_drop, "autogenerate", priority=DispatchPriority.LAST)


def _refuse_to_drop(context: object, changes: "UpgradeOps") -> PriorityDispatchResult:
    if any(change[0] == "remove_table" and change[1].name == VERSION_TABLE for change in changes.as_diffs()):
        raise CommandError(
            "This would drop the tables of gateway-persistence, with every message in them. "
            "In env.py, pass include_name=persistence.include_name to context.configure."
        )
    return PriorityDispatchResult.CONTINUE
