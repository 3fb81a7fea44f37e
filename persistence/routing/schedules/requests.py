"""Request ids, with which a change to a plan can be sent again."""

from collections.abc import Callable
from datetime import timedelta
from hashlib import sha256

from persistence.core import payloads
from persistence.core.scope import KeyName, encode_key
from persistence.core.transaction import Transaction
from persistence.errors import Conflict
from persistence.messaging.dedup import Dedup
from persistence.messaging.policies import DedupPolicy

_NAMESPACE = "persistence.plan_requests"
_LIFETIME = timedelta(days=7)


def once(tx: Transaction, request_id: KeyName | None, content: list[object], change: Callable[[], str]) -> str:
    """Make the change unless this request has made it. Returns the id of what it made or changed."""
    if request_id is None:
        return change()
    encode_key(request_id, "request_id")  # So that an error names the argument.
    seen, digest = Dedup(tx, DedupPolicy()), sha256(payloads.encode(content)).hexdigest()
    with tx.savepoint():  # A change that is refused leaves the request id unused.
        while not seen.first_seen(request_id, _LIFETIME, namespace=_NAMESPACE):
            if earlier := seen.value(request_id, namespace=_NAMESPACE):  # Else it has expired just now.
                if earlier["digest"] != digest:
                    raise Conflict("That request id was used for a different change. Use a new one.")
                return str(earlier["id"])
        result = change()
        seen.mark(request_id, _LIFETIME, value={"digest": digest, "id": result}, namespace=_NAMESPACE)
        return result
