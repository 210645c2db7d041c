"""A round's results on their way from the scheduler's queue into the strategy."""

from itertools import compress

import numpy as np

from fedmocha.coordinator.member import Roster
from fedmocha.coordinator.membership import Membership
from fedmocha.coordinator.scheduler import Scheduler
from fedmocha.coordinator.strategy import Aggregation, Strategy
from fedmocha.protocol.chain import Chain, wholes


def refuse_invalid(
    scheduler: Scheduler, roster: Roster, strategy: Strategy, members: Membership
) -> None:
    """Drop the results that cannot be answers to their requests."""
    every_row, end, refused = roster.rows[scheduler.answered()], 0, set[int]()
    for numbers, requests, results, _, _ in scheduler.answers:
        rows, end = every_row[end : end + len(numbers)], end + len(numbers)
        if isinstance(wholes(results)[0].payload, strategy.result_type):
            faults = strategy.validate_stack(rows, requests, results)
        else:
            faults = ["its result was of another method"] * len(rows)
        if any(faults):
            refused.update(compress(numbers, faults))
            for row, fault in zip(rows, faults, strict=True):
                members.record_error(roster.devices[row], fault)
    scheduler.discard(refused)


def aggregate(
    scheduler: Scheduler, roster: Roster, strategy: Strategy, members: Membership
) -> Aggregation | None:
    if not (answers := scheduler.answers):
        return None
    rows = roster.rows[scheduler.answered()]
    devices = [roster.devices[row] for row in rows.tolist()]
    ceilings = np.array([device.ceiling for device in devices])
    if strategy.setup.weighting == "row":
        ceilings *= [device.rows + device.test_rows for device in devices]
    requests = Chain([each.requests for each in answers])
    results = Chain([each.results for each in answers])
    aggregation = strategy.aggregate(rows, requests, results, ceilings)
    for position, fault in (aggregation.suspected | aggregation.rejected).items():
        members.record_error(devices[position], fault)
    return aggregation
