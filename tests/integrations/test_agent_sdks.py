import asyncio
from uuid import uuid4

import agents
import claude_agent_sdk as claude
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from claude_agent_sdk.testing import run_session_store_conformance
from openai import AsyncOpenAI

from persistence import errors
from persistence.integrations.claude_agent import SessionStore
from persistence.integrations.openai_agents import Session
from tests.helpers import CHAT, PRIVATE, Each, contents, flip, items

KEY = {"project_key": f"-home-{PRIVATE}", "session_id": "s"}


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


async def test_the_runner_goes_on_with_a_session_after_a_restart(store, open_store):
    asked = []

    async def complete(request):
        messages = (await request.json())["messages"]
        asked.append([message["role"] for message in messages])
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        answer = {"tool_calls": [call]} if len(messages) == 1 else {"content": f"{len(messages)} messages"}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **answer}}
        return web.json_response(
            {"id": "r", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
        )

    @agents.function_tool
    def look() -> str:
        return "seen"

    (app := web.Application()).router.add_post("/chat/completions", complete)
    async with TestServer(app) as server, AsyncOpenAI(base_url=str(server.make_url("")), api_key="none") as client:
        agent = agents.Agent("agent", model=agents.OpenAIChatCompletionsModel("m", client), tools=[look])
        for opened in store, open_store():
            session, untraced = Session(opened, CHAT), agents.RunConfig(tracing_disabled=True)
            result = await agents.Runner.run(agent, "hello", session=session, run_config=untraced)
    assert isinstance(session, agents.Session) and result.final_output == "5 messages"
    assert asked[-1] == ["user", "assistant", "tool", "assistant", "user"]
    assert items(Each(store, "history").window(CHAT)) == await session.get_items()


async def test_a_session_behaves_as_the_sdks_own(store):
    async def exercise(session):
        seen = [await session.get_items(), await session.pop_item(), await session.add_items([])]
        await session.add_items(said("a", "b", "c")), await session.add_items(said("c", "d"))
        seen += [await session.get_items(limit) for limit in (None, 0, 1, 3, 99)]
        seen += [await session.pop_item(), await session.get_items(9), await session.clear_session()]
        return [*seen, await session.get_items(), session.session_id]

    await Session(store, "other").add_items(said("stays"))
    for settings in None, agents.SessionSettings(limit=2), {"limit": 2}:
        theirs = agents.SQLiteSession("s", session_settings=settings)
        assert await exercise(Session(store, "s", settings)) == await exercise(theirs)
        theirs.close()
    assert await Session(store, "other").get_items() == said("stays")


async def test_a_damaged_item_is_left_out_and_not_popped(store, raw, caplog):
    await (session := Session(store, CHAT)).add_items(said("a", "b"))
    flip(raw, "gw_history", "item", "id = 2")
    with pytest.raises(errors.Unreadable):
        await session.pop_item()
    assert await session.get_items() == said("a") and "Damaged entries" in caplog.text


async def test_the_session_store_passes_the_sdks_conformance_suite(store, raw):
    def emptied():
        for table in ("gw_history", "gw_conversations", "gw_vault"):
            raw(f"DELETE FROM {table}")
        return SessionStore(store)

    await run_session_store_conformance(emptied)
    assert all(hasattr(SessionStore, name) for name in vars(claude.SessionStore) if not name.startswith("_"))


async def test_entries_are_deduplicated_by_uuid_also_in_a_race(store, open_store, db, keyring):
    stores = [SessionStore(store), SessionStore(open_store())]
    batch = [{"type": "x", "uuid": "a", "customTitle": "old"}, {"type": "x", "uuid": "a"}, {"type": "x", "uuid": "b"}]
    await asyncio.gather(*(stores[n % 2].append(KEY, batch) for n in range(6)))
    for entries in [{"type": "x", "customTitle": PRIVATE}] * 2, batch:
        await stores[0].append(KEY, entries)
    assert [entry.get("uuid") for entry in await stores[1].load(KEY)] == ["a", "b", None, None]
    [summary] = await stores[1].list_session_summaries(KEY["project_key"])
    assert summary["data"]["custom_title"] == PRIVATE and PRIVATE not in repr(contents(db, keyring))
    await stores[0].delete(KEY), await stores[0].append(KEY, batch)
    assert len(await stores[0].load(KEY)) == 2


async def test_the_sdks_helpers_work_on_it_and_a_damaged_index_mends(store, tmp_path, raw):
    sessions, session_id, folder = SessionStore(store), str(uuid4()), str(tmp_path)
    key = {"project_key": claude.project_key_for_directory(folder), "session_id": session_id}
    first = {"type": "user", "uuid": str(uuid4()), "sessionId": session_id, "message": said("Hello")[0]}
    await sessions.append(key, [first])
    flip(raw, "gw_vault", "value")
    await claude.rename_session_via_store(sessions, session_id, "Title", folder)
    fork = await claude.fork_session_via_store(sessions, session_id, folder)
    listed = {one.session_id: one for one in await claude.list_sessions_from_store(sessions, folder)}
    assert (listed[session_id].summary, listed[session_id].first_prompt, len(listed)) == ("Title", "Hello", 2)
    await claude.delete_session_via_store(sessions, session_id, folder)
    [message] = await claude.get_session_messages_from_store(sessions, fork.session_id, folder)
    assert message.message == said("Hello")[0] and await sessions.load(key) is None
