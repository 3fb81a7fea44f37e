"""Locks a runtime, and checks who is calling."""

from persistence.core.inputs import identifier
from persistence.core.transaction import Transaction
from persistence.errors import InvalidInput, LeaseLost
from persistence.turns.records import Generation
from persistence.turns.tables import GENERATIONS, RUNTIMES, GenerationRow, RuntimeRow


def lock_runtime(tx: Transaction, name: str) -> RuntimeRow:
    return RUNTIMES.ensure(tx, {"name": name}, state="clear")


def identify(tx: Transaction, generation: Generation) -> tuple[RuntimeRow, GenerationRow]:
    """The caller's generation as it is now, under its runtime's lock."""
    if not isinstance(generation, Generation):
        raise InvalidInput(f"generation must be what runtimes.start() returned, not {type(generation).__name__}.")
    runtime = RUNTIMES.find(tx, "exclusive", name=identifier(generation.runtime, "runtime"))
    row = GENERATIONS.find(tx, id=identifier(generation.id, "generation"))
    if not (runtime and row and (row.runtime, row.host, row.boot) == (runtime.name, generation.host, generation.boot)):
        raise LeaseLost(f"There is no generation {generation.id!r} with that host and boot. Start a new one.")
    return runtime, row


def require_lease(runtime: RuntimeRow, generation: GenerationRow) -> GenerationRow:
    if runtime.state != "active" or runtime.generation != generation.id:
        raise LeaseLost(
            f"Generation {generation.id!r} is {generation.state}, and does not hold the lease of {runtime.name!r}. "
            "Stop working under it."
        )
    return generation


def holder(tx: Transaction, generation: Generation) -> GenerationRow:
    """The caller's generation, which keeps the active lease until the transaction ends."""
    return require_lease(*identify(tx, generation))
