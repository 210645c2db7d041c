"""A device container's first process: shapes the link, gives up root, and runs the agent.

Usage: python -m fedmocha.fleet.launch --link down_kbit=32,up_kbit=32,round_trip_ms=100 COMMAND...
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from fedmocha.core.errors import FedmochaError
from fedmocha.fleet import layout
from fedmocha.fleet.link import Shaping, shape
from fedmocha.fleet.relay import Relay


def _link(text: str) -> Shaping:
    values = {key: float(value) for key, value in (pair.split("=") for pair in text.split(","))}
    mtu = int(values.pop("mtu", Shaping.mtu))
    return Shaping(**values, mtu=mtu)


def _shape_and_say(link: Shaping) -> Relay | None:
    if os.environ.get("FEDMOCHA_SHAPING") == "off":
        relay, way, news = None, "off", "WARNING: the link is not shaped (FEDMOCHA_SHAPING=off)"
    elif relay := shape(link):
        way, news = "tbf+relay", f"link: {link}, by tbf and a relay (this kernel has no netem)"
    else:
        way, news = "netem", f"link: {link}, by netem"
    Path(layout.SHAPING).write_text(way)
    print(news, file=sys.stderr)
    return relay


def _give_up_root() -> None:
    os.setgroups([])
    os.setgid(layout.USER)
    os.setuid(layout.USER)


def _supervise(command: list[str], relay: Relay | None) -> int:
    agent = subprocess.Popen(command)
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, lambda number, _: agent.send_signal(number))

    def carry(relay: Relay) -> None:
        try:
            relay.run()
        finally:
            agent.kill()  # It would be cut off for good; a restart brings a new link.

    if relay:
        threading.Thread(target=carry, args=(relay,), daemon=True).start()
    status = agent.wait()
    return status if status >= 0 else 128 - status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", type=_link, required=True)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    try:
        relay = _shape_and_say(args.link)
    except (FedmochaError, OSError) as error:
        sys.exit(f"fedmocha: cannot shape the link ({error}); FEDMOCHA_SHAPING=off runs without")
    _give_up_root()
    return _supervise(args.command, relay)


if __name__ == "__main__":
    sys.exit(main())
