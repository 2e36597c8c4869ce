"""Headless Chromium, driven through chromedriver's WebDriver protocol."""

import base64
import json
import os
import re
import shutil
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

FLAGS = [
    "--headless",
    "--window-size=1240,940",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# Only ends a run that hangs. It is far above what anything needs.
PATIENCE_SECONDS = 600

# A proxy from the environment could not reach this machine's loopback.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise FileNotFoundError(f"{program} is not on PATH")
    return path


@contextmanager
def running(command: Sequence[str], announcement: str) -> Iterator[str]:
    """Runs a server, and gives the group of the first line that matches `announcement`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            matches = (re.search(announcement, line) for line in server.stdout)
            match = next(filter(None, matches), None)
            if match is None:
                raise RuntimeError(f"{command[0]} ended before it listened")
            # A full pipe would stall the server.
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield match[1]
        finally:
            server.terminate()


def call(method: str, url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    try:
        with HTTP.open(request, timeout=PATIENCE_SECONDS) as response:
            return json.load(response)["value"]
    except urllib.error.HTTPError as error:
        raise RuntimeError(json.load(error)["value"]["message"]) from None


class Browser:
    def __init__(self, session: str) -> None:
        self.session = session

    def visit(self, url: str) -> None:
        call("POST", f"{self.session}/url", {"url": url})

    def element(self, selector: str) -> str:
        found = call(
            "POST",
            f"{self.session}/element",
            {"using": "css selector", "value": selector},
        )
        return f"{self.session}/element/{next(iter(found.values()))}"

    def click(self, selector: str) -> None:
        call("POST", f"{self.element(selector)}/click", {})

    def press(self, selector: str, keys: str) -> None:
        call("POST", f"{self.element(selector)}/value", {"text": keys})

    def text(self, selector: str) -> str:
        """What a visitor sees of an element: nothing, if it is hidden."""
        return str(call("GET", f"{self.element(selector)}/text"))

    def evaluate(self, expression: str) -> Any:
        return call(
            "POST",
            f"{self.session}/execute/sync",
            {"script": f"return {expression}", "args": []},
        )

    def screenshot(self) -> bytes:
        return base64.b64decode(call("GET", f"{self.session}/screenshot"))

    def complaints(self) -> list[str]:
        """The console's warnings and errors since the last call. WebGPU's are among them."""
        entries = call("POST", f"{self.session}/se/log", {"type": "browser"})
        return [entry["message"] for entry in entries if entry["level"] in ("WARNING", "SEVERE")]


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.2)


@contextmanager
def chromium(*flags: str) -> Iterator[Browser]:
    # Chromium refuses to start as root with its sandbox on.
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    capabilities = {
        "goog:chromeOptions": {
            "binary": find("chromium"),
            "args": [*FLAGS, *as_root, *flags],
        },
        "goog:loggingPrefs": {"browser": "ALL"},
    }
    with running([find("chromedriver"), "--port=0"], r"successfully on port (\d+)") as port:
        sessions = f"http://127.0.0.1:{port}/session"
        created = call("POST", sessions, {"capabilities": {"alwaysMatch": capabilities}})
        session = f"{sessions}/{created['sessionId']}"
        try:
            yield Browser(session)
        finally:
            call("DELETE", session)
