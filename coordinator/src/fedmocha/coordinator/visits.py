"""Devices that would like to leave, as under `agent --once`, and when they may."""

from collections.abc import Callable, Iterable

from fedmocha.coordinator.member import Member
from fedmocha.coordinator.membership import Membership
from fedmocha.coordinator.scheduler import Sends
from fedmocha.coordinator.training import Training
from fedmocha.protocol.messages import Visit, VisitOver


class Visits:
    def __init__(self, members: Membership, situation: Callable[[Member], str]) -> None:
        self._members, self._situation = members, situation
        self.numbers: dict[str, int] = {}
        """Of those that are not over, by device."""

    def begin(self, device: Member, visit: Visit) -> bool:
        """Returns whether it is new, and not repeated after another Hello."""
        if self.numbers.get(device.name) == visit.number:
            return False
        self.numbers[device.name] = visit.number
        self._members.record_visit(device)
        return True

    def end(self, names: Iterable[str], training: Training | None, now: float) -> Sends:
        """Those of these devices that have no more to do."""
        devices = [self._members.devices[name] for name in names]
        if training is None:
            free = [each for each in devices if not self._members.owes_summary(each)]
        else:
            free = training.has_nothing_for(devices, now)
        situations = {each.name: self._situation(each) for each in free}
        for each in devices:
            if each.last_error:
                situations[each.name] = f"the coordinator has refused its work: {each.last_error}"
        return [
            (name, VisitOver(self.numbers.pop(name), text)) for name, text in situations.items()
        ]
