import atexit
import json

from lark_channel import EventDispatcherHandler, RawRequest
from lark_channel.channel.normalize.dedup import Deduper
from lark_channel.ws.client import loop

from persistence import Scope
from persistence.integrations.lark import DedupStore, receiver
from tests.helpers import MINUTE, PRIVATE, Each, race

atexit.register(loop.close)  # The SDK makes it on import.


def event(message_id, **more):
    header = {"event_id": "e", "event_type": "im.message.receive_v1", "token": "verification", "app_id": "cli_1"}
    message = {"message_id": message_id, "chat_id": "oc_1", "chat_type": "p2p", "message_type": "text", **more}
    about = {
        "sender": {"sender_id": {"open_id": "ou_1"}},
        "message": message | {"content": json.dumps({"text": PRIVATE})},
    }
    return {"schema": "2.0", "header": header, "event": about}


def test_the_sdks_deduper_remembers_across_a_restart_and_on_any_thread(store, open_store, clock):
    before, after = (Deduper(DedupStore(opened), ttl_seconds=60) for opened in (store, open_store()))
    assert race(*(lambda n=n: before.check_and_mark("a", f"e{n}", f"m{n}") for n in range(8))) == [True] * 8
    assert [after.check_and_mark("a", "other event", "m3"), after.check_and_mark("b", "e3", "m3")] == [False, True]
    clock.advance(MINUTE)
    assert after.check_and_mark("a", "e3", "m3")


def test_lark_hears_of_success_only_for_a_message_that_is_stored(store, raw):
    handler = (
        EventDispatcherHandler.builder("", "verification").register_p2_im_message_receive_v1(receiver(store)).build()
    )

    def deliver(body):
        request = RawRequest()
        request.uri, request.body = "/lark", json.dumps(body).encode()
        return handler.do(request).status_code

    raw("ALTER TABLE gw_messages RENAME COLUMN addressed TO broken")
    assert deliver(event("om_1")) == 500
    raw("ALTER TABLE gw_messages RENAME COLUMN broken TO addressed")
    sent = event("om_1"), event("om_1"), event("om_2", chat_type="group"), event("om_3", thread_id="omt_1")
    assert list(map(deliver, sent)) == [200] * 4
    claims = sorted(Each(store, "inbox").claim(limit=9, per_lane=9), key=lambda claim: claim.key)
    assert [claim.payload for claim in claims] == [body["event"] for body in sent[1:]]
    chat = Scope(app="cli_1", chat="oc_1", kind="direct")
    assert [claim.scope for claim in claims] == [
        chat,
        chat.replace(kind="group"),
        chat.replace(kind="topic", topic="omt_1"),
    ]
