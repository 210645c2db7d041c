"""A device as a state machine: a message goes in, the messages to send come out.

It holds no rows and knows no method. Its `Holder` has the rows, and a `Client` does the work.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from fedmocha.core.errors import FedmochaError, InputError, PeerError
from fedmocha.core.limits import check_device_name
from fedmocha.core.threads import cores, side_by_side
from fedmocha.data.table import Table
from fedmocha.device_agent.client import MODEL_MISMATCH, REQUEST_MISMATCH, Client, Evaluation
from fedmocha.device_agent.holder import Holder, Seat
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.outlet import Outlet
from fedmocha.device_agent.request_checks import check_welcome
from fedmocha.models.model import Model
from fedmocha.preprocessing.wellformed import check_schema
from fedmocha.protocol.messages import (
    Downlink,
    EvaluateRequest,
    EvaluateResult,
    FitRequest,
    Hello,
    PullData,
    SchemaMismatch,
    Setup,
    Uplink,
    Visit,
    VisitOver,
)
from fedmocha.protocol.outline import Schema, Welcome
from fedmocha.protocol.stack import positions_by_key, take, values
from fedmocha.tables.pieces import Appended

_libraries = cache(ThreadpoolController)


class Answers(NamedTuple):
    """Messages of one kind, from the agents at these positions."""

    positions: Sequence[int]
    messages: Sequence[Uplink]


class Agent:
    def __init__(
        self, holder: Holder, nonce: int, observe: Callable[[Uplink], object] | None = None
    ) -> None:
        """`nonce` is 31 random bits, new at each start."""
        check_device_name(holder.name)
        self.holder, self.name = holder, holder.name
        self.keeps_models = True
        """False where nobody will ask it for one, as in a simulation."""
        self.revision = 0
        """Grows whenever the holder's snapshot is worth writing again."""
        self._outlet = Outlet(observe=observe)
        self._serial = nonce << 32
        self._last_fit = self._last_kept = 0
        """The ids of the last requests that were taken up."""
        self._declined = False
        """The last model that it was to keep."""
        self.visit: Visit | None = None
        """Until it is over."""
        self.last_visit = VisitOver(0, "")
        self._welcomed = False
        self._schema: Schema | None = None
        self._seat: Seat | None = None

    @property
    def model(self) -> Model | None:
        return self.holder.model

    def hello(self) -> Uplink:
        """The first message of each stream."""
        return self._release([self._start_over(self.holder.hello())])[0]

    def begin_visit(self) -> list[Uplink]:
        """Ask to be told, by `last_visit`, when there is no more to do."""
        self.visit = Visit((self.visit or self.last_visit).number + 1)
        return self._visit_so_far()

    def _visit_so_far(self) -> list[Uplink]:
        return self._release([self.visit] if self.visit and self._welcomed else [])

    def replace_table(self, table: Table | Appended) -> list[Uplink]:
        """These are all of the device's rows now."""
        try:
            self.holder.replace_table(table)
        except InputError as error:
            return self.cannot_read(error)
        return self._data_change()

    def cannot_read(self, error: InputError) -> list[Uplink]:
        self.holder.cannot_read(error)
        return self._data_change()

    def receive(self, message: Downlink, meter: Meter) -> list[Uplink]:
        """May compute for as long as `meter` lets it. A Goodbye is the driver's to act on."""
        if isinstance(message, FitRequest):
            return self._release(self._answers(message, meter))
        if isinstance(message, EvaluateRequest):
            return self._release(self._answers(message, meter)) + self._data_change()
        if isinstance(message, VisitOver):
            # One that has crossed a Hello does not know of the rows that this tells of.
            if self.visit and self.visit.number == message.number and self._welcomed:
                self.visit, self.last_visit = None, message
            return []
        if isinstance(message, Welcome):
            check_welcome(message)
        elif isinstance(message, Schema):
            check_schema(message)
        try:
            answers = self._answers(message, meter)
        except FedmochaError as error:
            if not self.holder.can_outlast(error):
                raise
            answers = self._fall_back(error)
        if isinstance(message, Welcome):
            self._outlet.held_back = self.holder.held_back
        if self.visit and self._welcomed and not answers and self._is_stuck_at(message):
            situation = "the device has no rows that the fleet can use"
            self.last_visit, self.visit = VisitOver(self.visit.number, situation), None
        answers = self._release(answers) + self._data_change()
        return answers + self._visit_so_far() if isinstance(message, Welcome) else answers

    def _is_stuck_at(self, unanswered: Downlink) -> bool:
        """The coordinator will now wait for work that the device cannot do."""
        if isinstance(unanswered, Welcome):
            return unanswered.wants_summary
        return isinstance(unanswered, Setup | SchemaMismatch) and self._seat is None

    def _answers(self, message: Downlink, meter: Meter) -> list[Uplink]:
        return [each.messages[0] for each in receive_together([self], [message], [meter])]

    def _release(self, messages: Sequence[Uplink]) -> list[Uplink]:
        return [each for message in messages for each in self._outlet.release(message)]

    def _data_change(self) -> list[Uplink]:
        change = self.holder.data_change() if self._welcomed else None
        return self._release([change] if change else [])

    def _start_over(self, hello: Hello) -> Hello:
        """What was on its way before a Hello is of no use until the Welcome that answers it."""
        self._welcomed, self._schema, self._seat = False, None, None
        return hello

    def _fall_back(self, error: FedmochaError, reason: str | None = None) -> list[Uplink]:
        self._seat = None
        hello = self.holder.fall_back(error, reason)
        return [self._start_over(hello)] if hello else []

    def _attend_to(self, message: Downlink) -> list[Uplink]:
        """The messages that a device answers by itself."""
        if not self._welcomed:
            return []
        if isinstance(message, Schema):
            self._schema = message
        elif isinstance(message, SchemaMismatch):
            return self._fall_back(InputError(message.reason), message.reason)
        elif isinstance(message, PullData) and (answer := self.holder.pull(message)):
            self._seat = None  # Until the Setup that shows the answer to have arrived.
            return [self._start_over(answer) if isinstance(answer, Hello) else answer]
        return []

    def _conclude(
        self, request: EvaluateRequest, evaluation: Evaluation, model: Callable[[], Model]
    ) -> EvaluateResult:
        challenge = self.holder.challenge(model, request) if request.challenge else None
        if request.keep and self.keeps_models and not _overtaken(request.id, self._last_kept):
            self._declined = not self.holder.keep(model(), request)
            self._last_kept = request.id
        declined = request.keep and self._declined
        return EvaluateResult(request.id, *self.holder.screened(evaluation), challenge, declined)


def _overtaken(id: int, last: int) -> bool:
    """Ids rise within one run of the coordinator."""
    return id < last and id >> 32 == last >> 32


def receive_together(
    agents: Sequence[Agent], messages: Sequence[Any], meters: Sequence[Meter]
) -> list[Answers]:
    """Give each agent one message. The messages are of one kind, and so are the agents' holders.

    Only a simulation calls this itself, since it leaves out `Agent.receive`'s checks on a peer.
    """
    kind = type(messages[0])
    if kind is FitRequest:
        return _fit(agents, messages, meters)
    if kind is EvaluateRequest:
        return list(_evaluate(agents, messages, meters))
    if kind is Welcome:
        return list(_join(agents, messages))
    if kind is Setup:
        _begin_stage(agents, messages)
        return []
    return [
        Answers([position], answers)
        for position, (agent, message) in enumerate(zip(agents, messages, strict=True))
        if (answers := agent._attend_to(message))
    ]


def _join(agents: Sequence[Agent], welcomes: Sequence[Welcome]) -> Iterator[Answers]:
    for positions in positions_by_key(map(id, welcomes)).values():
        welcome, asked = welcomes[positions[0]], []
        for position in positions:
            agent = agents[position]
            agent._welcomed, agent._schema, agent._seat = True, None, None
            if hello := agent.holder.accept(welcome):
                yield Answers([position], [agent._start_over(hello)])
            elif welcome.wants_summary:
                asked.append(position)
        if asked:
            holders = [agents[position].holder for position in asked]
            summaries = type(holders[0]).summaries(holders, welcome)
            sent = {position: each for position, each in zip(asked, summaries, strict=True) if each}
            if sent:
                yield Answers(list(sent), list(sent.values()))


def _begin_stage(agents: Sequence[Agent], setups: Sequence[Setup]) -> None:
    for positions in positions_by_key(map(id, setups)).values():
        ready = [agents[position] for position in positions if agents[position]._schema]
        if not ready:
            continue
        holders = [agent.holder for agent in ready]
        schemas = [agent._schema for agent in ready if agent._schema]
        for agent in ready:
            agent._seat = None  # The last stage's memory is freed before the next one's is taken.
        seats = type(holders[0]).begin(holders, schemas, setups[positions[0]])
        for agent, seat in zip(ready, seats, strict=True):
            agent._seat = seat
            agent.revision += 1


def _by_client(agents: Sequence[Agent], requests: Sequence[Any]) -> dict[Client, list[int]]:
    """The positions of the requests that are of their agents' present stage."""
    clients: dict[Client, list[int]] = {}
    for position, (agent, stage) in enumerate(zip(agents, values(requests, "stage"), strict=True)):
        if (seat := agent._seat) and seat.client.setup.key == stage:
            clients.setdefault(seat.client, []).append(position)
    return clients


def _is_large(client: Client) -> bool:
    return client.cells >= client.cells_for_a_thread


def _fit(
    agents: Sequence[Agent], requests: Sequence[FitRequest], meters: Sequence[Meter]
) -> list[Answers]:
    ids = values(requests, "id")

    def answer(work: tuple[Client, list[int]]) -> Answers:
        client, offered = work
        positions, members = [], []
        serial = 1 + max([agents[position]._serial for position in offered])
        for position in offered:
            agent, id = agents[position], ids[position]
            if not (_overtaken(id, agent._last_fit + 1) or agent._outlet.held_back):
                assert agent._seat is not None
                agent._last_fit, agent._serial = id, serial
                agent.revision += 1
                positions.append(position)
                members.append(agent._seat.member)
        if not positions:
            return Answers([], [])
        taken = take(requests, positions)
        if not isinstance(taken[0].payload, client.request_type):
            raise PeerError(REQUEST_MISMATCH)
        return Answers(positions, client.fit(members, taken, take(meters, positions), serial))

    work = list(_by_client(agents, requests).items())
    large = [each for each in work if _is_large(each[0])] if work[1:] else []
    if len(large) < 2 or len(large) < cores():
        answers = list(map(answer, work))
    else:
        answers = [answer(each) for each in work if not _is_large(each[0])]
        with _libraries().limit(limits=1):
            answers += side_by_side(answer, large)
    return [each for each in answers if each.positions]


def _evaluate(
    agents: Sequence[Agent], requests: Sequence[EvaluateRequest], meters: Sequence[Meter]
) -> Iterator[Answers]:
    for client, positions in _by_client(agents, requests).items():
        recalled = {}
        for position in positions:
            seat, payload = agents[position]._seat, requests[position].payload
            assert seat is not None
            if not isinstance(payload, client.model_types):
                raise PeerError(MODEL_MISMATCH)
            # A request that goes unanswered is repeated in full.
            if (payload := client.recall(seat.member, payload)) is not None:
                recalled[position] = seat.member, payload
        if not recalled:
            continue
        members, payloads = zip(*recalled.values(), strict=True)
        evaluations = client.evaluate(members, payloads, breakdown=requests[positions[0]].keep)
        results = []
        for (position, own), evaluation in zip(recalled.items(), evaluations, strict=True):
            agent = agents[position]
            model = partial(client.model, *own, agent.name, meters[position])
            results.append(agent._conclude(requests[position], evaluation, model))
        yield Answers(list(recalled), results)
