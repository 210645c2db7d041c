"""The set-up container: leaves an invite of its own in each device's volume. Safe to run again."""

import argparse
from pathlib import Path

from fedmocha.coordinator.access.invites import make_invite
from fedmocha.core.figures import count
from fedmocha.device_agent.link.credential import has_met
from fedmocha.fleet import layout
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import write_text

_INVITE_SECONDS = 24 * 3600


def invite_devices(state: Path, folders: dict[str, Path]) -> int:
    """Invite those that have not joined this coordinator yet, and say how many they were."""
    fleet = Invite.of_operator(state)
    new = [name for name in folders if not has_met(fleet, folders[name] / layout.AGENT_STATE)]
    for name in new:
        invite = make_invite(state, _INVITE_SECONDS, name=name)
        write_text(folders[name] / layout.INVITE, invite.format(), private=True)
    return len(new)


def hand_out_demo(folders: dict[str, Path]) -> None:
    from fedmocha.simulation.synthetic import demo_fleet
    from fedmocha.tables.archives import write_npz

    for folder, table in zip(folders.values(), demo_fleet(len(folders)).values(), strict=True):
        # Rows that are there stay: the user may have replaced them.
        if not (folder / layout.ROWS).exists():
            write_npz(folder / "draft.npz", table)
            (folder / "draft.npz").replace(folder / layout.ROWS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", action="store_true", help="also hand out the built-in rows")
    parser.add_argument("devices", nargs="+", metavar="SERVICE=DEVICE")
    args = parser.parse_args()
    pairs = (each.split("=", 1) for each in args.devices)
    folders = {device: Path(layout.DEVICES, service) for service, device in pairs}
    if args.demo:
        hand_out_demo(folders)
    print("Invited", count(invite_devices(Path(layout.STATE), folders), "device"))


if __name__ == "__main__":
    main()
