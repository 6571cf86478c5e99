"""usage: status_image.py OUT.png

Photographs the status page of a real hub on loopback. The weights are synthetic, training and
generation are sleeps, and a proxy slows each link that stands for a WAN.
"""

import sys
import tempfile
import threading
from pathlib import Path

from browser import Browser
from cluster import wait_for
from sync_lab import Lab, save_steps
from toy_run import ToyActor, ToyTrainer

WIDTH = 1200
# Large enough that followers measure their bandwidth on a delta.
SPECS = {f"w{i}": ("BF16", (2048, 2048)) for i in range(8)}
PACE_SECONDS = 0.02
# Name, region, Mbit/s (or None behind a relay), seconds a job.
FLEET = [
    ("oslo-1", "eu-north", 30, 0.35),
    ("oslo-2", "eu-north", None, 0.37),
    ("ohio-1", "us-east", 18, 0.45),
    ("ohio-spot", "us-east", None, 0.45),
    ("sydney-1", "ap-south", 5, 0.7),
]


def slow_url(lab, hub, role, megabits, paced):
    proxy = lab.proxy(hub.port)
    paced.append((proxy, megabits * 125_000 * PACE_SECONDS))
    return proxy.url(hub.folder / f"{role}.url")


def pace(paced, stopped):
    for proxy, _ in paced:
        proxy.limit, proxy.up_limit = proxy.down, proxy.up
    while not stopped.wait(PACE_SECONDS):
        for proxy, allowance in paced:
            proxy.limit = min(proxy.limit, proxy.down) + allowance
            proxy.up_limit = min(proxy.up_limit, proxy.up) + allowance


def photograph(lab):
    steps = save_steps(lab.folder, SPECS, 3, share=0.013)
    hub, paced, actors = lab.hub(), [], {}
    for name, region, megabits, seconds in FLEET:
        url = slow_url(lab, hub, "actor", megabits, paced) if megabits else hub.actor_url
        relay = {"relay": "127.0.0.1:0"} if megabits else {}
        actors[name] = actor = lab.enter_context(ToyActor(url, name, region=region, **relay))
        actor.keep(lambda actor=actor, seconds=seconds: actor.serve(seconds, 0.1))
        wait_for(lambda name=name: name in hub.followers(), name)
    trainer = lab.enter_context(ToyTrainer(slow_url(lab, hub, "trainer", 40, paced), lease_ms=2000))
    trainer.keep(lambda: trainer.train(steps, jobs=24, seconds=1.1))
    browser = lab.enter_context(Browser(lab.folder / "browser"))
    browser.open(hub.status()["page"], WIDTH)

    def await_version(number):
        wait_for(lambda: f"version {number}: " in hub.log, f"version {number}", 300)

    await_version(1)
    stopped = threading.Event()
    lab.callback(stopped.set)
    threading.Thread(target=pace, args=(paced, stopped)).start()
    await_version(9)
    actors["ohio-spot"].call("leave", 5000)
    actors["ohio-spot"].handle.close()
    await_version(11)
    for step in range(1, 12):
        trainer.call("plot", 0, step, 0.2 + step / 20 + (step * 7 % 5) / 40)
    for step in (0, 5, 10):
        trainer.call("plot", 1, step, 0.25 + step / 22)
    wait_for(lambda: len(browser.each("#curves .dot")) == 4, "the curves")
    wait_for(lambda: any(browser.each("#fleet td:last-child")), "an actor that is behind")
    browser.call("Emulation.setScriptExecutionDisabled", value=True)
    browser.resize(WIDTH, browser.evaluate("document.body.offsetHeight"))
    return browser.screenshot()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as made:
        Path(sys.argv[1]).write_bytes(photograph(made))
