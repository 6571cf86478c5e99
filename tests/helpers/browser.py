"""Headless Chromium, driven over its DevTools pipe. It can look up no name and has no proxy."""

import base64
import contextlib
import fcntl
import itertools
import json
import os
import select
import shutil
import signal
import subprocess

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # which cannot be had as root, or in most containers
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE = 120


def find_chromium():
    found = filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"]))
    path = next(found, None)
    assert path, "Chromium is not installed: run make watch-tools"
    return path


def high(descriptor):
    """Moves it out of the way of the two that Chromium wants."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 10)
    os.close(descriptor)
    return moved


class Browser(contextlib.AbstractContextManager):
    def __init__(self, folder):
        its_input, self.output, self.input, its_output = map(high, (*os.pipe(), *os.pipe()))
        folder.mkdir()
        redirect = f'exec "$@" 3<&{its_input} 4>&{its_output}'
        with (folder / "chromium.log").open("wb") as log:
            self.process = subprocess.Popen(
                ["bash", "-c", redirect, "-", find_chromium(), *FLAGS, f"--user-data-dir={folder}"],
                pass_fds=(its_input, its_output),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        os.close(its_input)
        os.close(its_output)
        self.numbers, self.unread, self.events, self.session = itertools.count(1), b"", [], {}

    def open(self, url, width=1200, height=800):
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        self.resize(width, height)
        self.call("Page.navigate", url=url)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def call(self, method, **parameters):
        number = next(self.numbers)
        request = {"id": number, "method": method, "params": parameters, **self.session}
        os.write(self.output, json.dumps(request).encode() + b"\0")
        while (message := self.receive()).get("id") != number:
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.input], [], [], PATIENCE)[0], "Chromium does not answer"
            more = os.read(self.input, 1 << 20)
            assert more, "Chromium has ended: see chromium.log"
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, field="textContent"):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map(element => element.{field})")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def __exit__(self, *exception):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.input)
        os.close(self.output)
