"""Telegram's Bot API, as far as the tests need it, on loopback."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from aiohttp import web


def text_update(update_id, text, chat=42, **more):
    about = {"id": chat, "type": "private" if chat > 0 else "supergroup"}
    sender = {"id": abs(chat), "is_bot": False, "first_name": "User"}
    message = {"message_id": update_id, "date": 1_900_000_000, "chat": about, "from": sender, "text": text, **more}
    return {"update_id": update_id, "message": message}


def refusal(status, description, **parameters):
    body = {"ok": False, "error_code": status, "description": description, "parameters": parameters}
    return web.json_response(body, status=status)


class BotApi:
    """Like Telegram, it drops the updates below an offset for good. `intercept(call)` may answer in its place."""

    def __init__(self):
        self.updates, self.offsets = defaultdict(list), defaultdict(list)
        self.calls, self.intercept = [], lambda call: None
        self.app = web.Application()
        self.app.router.add_post("/bot{token}/{method}", self._serve)

    @property
    def texts(self):
        return [call["text"] for call in self.calls if call["method"] == "sendMessage"]

    async def _serve(self, request):
        bot = int(request.match_info["token"].partition(":")[0])
        call = {"bot": bot, "method": request.match_info["method"], **await request.post()}
        if (answer := self.intercept(call)) is not None:
            return await answer if asyncio.iscoroutine(answer) else answer
        if call["method"] == "getUpdates":
            result = await self._updates(bot, int(call.get("offset", 0)))
        elif call["method"] == "getMe":
            result = {"id": bot, "is_bot": True, "first_name": "Bot", "username": "test_bot"}
        else:
            self.calls.append(call)
            result = text_update(len(self.calls), "sent")["message"]
        return web.json_response({"ok": True, "result": result})

    async def _updates(self, bot, offset):
        self.offsets[bot].append(offset)
        self.updates[bot][:] = [update for update in self.updates[bot] if update["update_id"] >= offset]
        with suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                while not self.updates[bot]:
                    await asyncio.sleep(0.005)
        return self.updates[bot][:100]
