"""Firefox over WebDriver BiDi, since Playwright drives only its own build of it."""

import asyncio
import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import aiohttp

from support.processes import PATIENCE, wait_until


class Firefox:
    def __init__(self, run, socket):
        self._run, self._socket, self._calls = run, socket, 0
        self.errors = []
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._tab = {"context": self._call("browsingContext.create", type="tab")["context"]}

    def _call(self, method, **params):
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": params}
        self._run(self._socket.send_json(command))
        while True:
            message = self._run(self._socket.receive_json(timeout=PATIENCE))
            if message.get("id") == self._calls:
                assert message["type"] == "success", message
                return message["result"]
            if message["params"].get("level") == "error":
                self.errors.append(message["params"]["text"])

    def goto(self, url, width=1280):
        size = {"width": width, "height": 800}
        self._call("browsingContext.setViewport", viewport=size, **self._tab)
        self._call("browsingContext.navigate", url=url, wait="complete", **self._tab)

    def evaluate(self, expression):
        script = f"(async () => JSON.stringify(await ({expression}) ?? null))()"
        done = self._call("script.evaluate", expression=script, target=self._tab, awaitPromise=True)
        assert done["type"] == "success", done
        return json.loads(done["result"]["value"])

    def pdf(self):
        return base64.b64decode(self._call("browsingContext.print", **self._tab)["data"])

    def screenshot(self):
        shot = self._call("browsingContext.captureScreenshot", origin="document", **self._tab)
        return base64.b64decode(shot["data"])


@contextmanager
def running_firefox(program, profile):
    async def connect(place):
        http = aiohttp.ClientSession()
        url = f"ws://{place['ws_host']}:{place['ws_port']}/session"
        return http, await http.ws_connect(url, max_msg_size=0)

    def run(coroutine):
        # In another thread, since Playwright's event loop may be running in this one.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(loop.run_until_complete, coroutine).result()

    command = [program, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    loop, address = asyncio.new_event_loop(), profile / "WebDriverBiDiServer.json"
    try:
        text = wait_until(lambda: address.exists() and address.read_text(), "Firefox")
        http, socket = run(connect(json.loads(text)))
        try:
            yield Firefox(run, socket)
        finally:
            run(http.close())
    finally:
        process.terminate()
        process.wait()
        loop.close()
