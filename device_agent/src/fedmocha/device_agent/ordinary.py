"""The holder of a device that has no privacy budget."""

import logging
import math
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fedmocha.core.errors import FedmochaError, InputError, PeerError
from fedmocha.core.job import Job
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.snapshot import Snapshot
from fedmocha.data.row_hashes import RowHashes, row_hashes
from fedmocha.data.table import Table
from fedmocha.device_agent import unseen
from fedmocha.device_agent.champion import Challenger, Champion, rows_to_withhold
from fedmocha.device_agent.client import Client, DeviceMethod, Evaluation, MakeSolver
from fedmocha.device_agent.data_version import DataVersion
from fedmocha.device_agent.dataset import Dataset, summaries_of
from fedmocha.device_agent.disclosures import Disclosures
from fedmocha.device_agent.examples import Examples
from fedmocha.device_agent.holder import Holder, Seat
from fedmocha.device_agent.local_dataset import LocalDataset
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.request_checks import TooLarge, check_memory, check_setup
from fedmocha.models.model import Basis, Model
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import (
    Challenge,
    DataAppended,
    DataChanged,
    Drift,
    ErrorSums,
    EvaluateRequest,
    Hello,
    PullData,
    Setup,
)
from fedmocha.protocol.outline import Schema, Summary, Welcome
from fedmocha.tables.pieces import Appended, as_table, joined

_UNCHANGED, _NO_ERRORS = DataChanged(), ErrorSums()
_log = logging.getLogger(__name__)


class OrdinaryHolder(Holder):
    def __init__(
        self,
        methods: Mapping[str, DeviceMethod],
        name: str,
        table: Table | None,
        *,
        positive: str | None = None,
        min_rows: int = 0,
        max_memory: float = math.inf,
        saved: Snapshot | None = None,
        model: Model | None = None,
        disclosures: Disclosures | None = None,
        salt: bytes | None = None,
        alone: bool = False,
        make_solver: MakeSolver | None = None,
    ) -> None:
        """`salt` hides the rows' fingerprint. `alone`, it is the whole of a fleet in its user's own
        process, and seals no text."""
        self.name, self._methods, self._saved = name, methods, saved
        self.champion = Champion(model, saved.values.get("champion") if saved else None)
        self._positive, self._min_rows, self.max_memory = positive, min_rows, max_memory
        self._alone, self._make_solver = alone, make_solver
        # Another least number of rows may move the test rows, which makes it another version.
        if saved and saved.values.get("min_rows", min_rows) == min_rows:
            salt = bytes.fromhex(saved.values["salt"])
        self._salt = salt or secrets.token_bytes(16)
        disclosures = Disclosures() if disclosures is None else disclosures
        self.data = LocalDataset(name, self._salt, min_rows, disclosures, saved)
        self.seat: Seat | None = None
        self._seated: DataVersion | None = None
        """The one that the seat's client has."""
        self._announced: Hello | None = None
        self._told = _UNCHANGED
        self._unreadable = self._unusable = ""
        self._most_rows: int | None = None
        """That a job has had room for."""
        self._drift: Drift | None = None
        """As it was last told."""
        self._live = _NO_ERRORS
        self._scored: list[RowHashes] = []
        """The rows of those errors."""
        if table is not None:
            self.data.replace(table)

    @property
    def model(self) -> Model | None:
        return self.champion.model

    @property
    def held_back(self) -> bool:
        if self.data.data_version:
            return self.data.data_version.held_back
        table = self.data.table
        return not self._unreadable if table is None else len(table) < self._min_rows

    @property
    def caught_up(self) -> bool:
        stuck = self.data.table is None or bool(self._unusable)
        return self.model is not None and (stuck or self.data.learned)

    def warm_up(self) -> None:
        self._methods[Job.method].client_type()

    def replace_table(self, table: Table | Appended) -> None:
        before = self.data.version
        self.data.replace(table)
        self._unreadable = ""
        if self.data.version != before:
            self._unusable = ""
        if self._scored and not self.data.has(np.concatenate(self._scored)):
            # A row that has gone stops counting, and could otherwise be scored again and again.
            self._live, self._scored = _NO_ERRORS, []
        self._show_rows()

    def _show_rows(self) -> None:
        """The champion scores those that are new, and says which are to be trained on."""
        if self.data.rows is None:
            return
        arrived, errors = self.champion.see(self.data.rows)
        if arrived is not None:
            self._live += unseen.tally(errors)
            self._scored.append(row_hashes(arrived))
        self.data.narrow(*self.champion.span(self._most_rows))

    def rows(self) -> Table | None:
        if (given := self.data.table) is None:
            return None
        table = as_table(given)
        return table.whole(None) if table.whole else table

    def forget(self) -> None:
        self.champion.forget()
        self.data.forget()
        self.model_revision += self.model is not None
        self._show_rows()

    def cannot_read(self, error: InputError) -> None:
        if (trouble := _discreet(error)) != self._unreadable:
            _log.warning("keeping the rows as they were: %s", error)
        self._unreadable = trouble

    def data_change(self) -> DataChanged | None:
        change = DataChanged(
            ready=self.data.ready,
            idle=self.data.data_version is None and not self.held_back,
            waiting=self.data.waiting,
            trouble=self._unreadable or self._unusable,
            # Its verdict moves on only with the sums, or it would tell of fewer rows than they do.
            drift=self._drift if self._scored else self.champion.drift,
            changed_meaning=self.champion.has_new_meaning,
        )
        told, self._told = self._told, change
        if self._live.rows >= FEWEST_ROWS and self.data.maker.may_score(
            np.concatenate(self._scored)
        ):
            self._told = change = replace(change, drift=self.champion.drift)
            change = replace(change, live=self._live)
            self._live, self._scored = _NO_ERRORS, []
        self._drift = change.drift
        return None if change == told else change

    def hello(self) -> Hello:
        self._announced = self._present_hello()
        return self._announced

    def _present_hello(self) -> Hello:
        current = self.data.data_version
        version = current.id if current else self.data.version
        if self.data.table is None and self._saved:
            version = self._saved.values["data"]
        continues = current is not None and current.continues
        changed = self.champion.has_new_meaning and not self.held_back
        return Hello(self.name, version, self.held_back, continues, changed_meaning=changed)

    def _has_moved_on(self, now: Hello) -> bool:
        said = self._announced or now
        return (said.data_version, said.held_back) != (now.data_version, now.held_back)

    def accept(self, welcome: Welcome) -> Hello | None:
        if welcome.epsilon:
            raise PeerError("the fleet's job is private, and this device has no budget")
        said = self._announced = self._announced or self._present_hello()
        self._told = _UNCHANGED
        self.data.read_for(welcome)
        self._show_rows()
        self.data.prepare()
        # Only now is it known how many windows there are, and which rows the fleet has had.
        now = self._present_hello()
        if welcome.wants_summary and not self._has_moved_on(now) and self.data.consolidate():
            return self.hello()
        if self._has_moved_on(now) or (welcome.wants_summary and said.continues != now.continues):
            return self.hello()
        return None

    @property
    def _dataset(self) -> Dataset | None:
        return self.data.data_version.dataset if self.data.data_version else None

    @classmethod
    def summaries(cls, holders: Sequence[Self], welcome: Welcome) -> list[Summary | None]:
        """The holders of a group have the same options."""
        if (positive := holders[0]._positive) is not None:
            welcome = replace(welcome, positive=positive)
        datasets = {each: own for each in holders if (own := each._dataset) and not each.held_back}
        names = [None if each._alone else each.name for each in datasets]
        found = summaries_of(list(datasets.values()), welcome, names)
        return list(map(dict(zip(datasets, found, strict=True)).get, holders))

    @classmethod
    def begin(
        cls, holders: Sequence[Self], schemas: Sequence[Schema], setup: Setup
    ) -> list[Seat | None]:
        methods = holders[0]._methods
        check_setup(setup, schemas[0], methods)
        kind = methods[setup.method].client_type()
        shared = {id(schema): schema for schema in schemas}
        transforms = {key: Transform(schema, setup.features) for key, schema in shared.items()}
        seats: dict[Self, Seat | None] = {}
        unseated, datasets, own_transforms = [], [], []
        for holder, schema in zip(holders, schemas, strict=True):
            transform = transforms[id(schema)]
            if holder.data.data_version and not len(holder.data.data_version.rows):
                holder.seat = holder._seated = None  # Every row has been erased by order.
                holder.data.confirm()
                seats[holder] = Seat(_RowlessClient(setup, kind, transform), 0)
            elif (dataset := holder._dataset) is None:
                rowless = _RowlessClient(setup, kind, transform)
                seats[holder] = Seat(rowless, 0) if holder.held_back else None
            elif not holder._is_seated(setup, schema):
                check_memory(setup, transform, dataset.table, holder.max_memory)
                unseated.append(holder)
                datasets.append(dataset)
                own_transforms.append(transform)
        # A solver that stands in for the usual one works on one device at a time.
        grouping = Client if holders[0]._make_solver or not unseated else kind
        for group in grouping.groups(setup, datasets, own_transforms):
            cls._seat_together(
                [unseated[i] for i in group],
                [datasets[i] for i in group],
                [own_transforms[i] for i in group],
                kind,
                setup,
            )
        for holder in holders:
            if holder not in seats:
                holder.data.confirm()
        return [seats.get(holder, holder.seat) for holder in holders]

    def _is_seated(self, setup: Setup, schema: Schema) -> bool:
        return self._seated is self.data.data_version and self._has_stage(setup, schema)

    def _has_stage(self, setup: Setup, schema: Schema) -> bool:
        if self.seat is None or self.seat.client.setup.key != setup.key:
            return False
        own = self.seat.client.examples.transforms[self.seat.member]
        return own.schema.scaling == schema.scaling

    def _examples(
        self, setup: Setup, datasets: list[Dataset], transforms: list[Transform]
    ) -> Examples:
        """Of the group that this is the first of. A device that has appended rows is alone."""
        version, seated = self.data.data_version, self._seated
        assert version is not None
        if self.seat and seated and (examples := self.seat.client.examples).datasets == datasets:
            if seated is version and examples.serves(setup, transforms):
                return examples
            if version.follows(seated) and self._has_stage(setup, transforms[0].schema):
                return examples.plus(version.appended[-1], version.cover)
        examples = Examples(setup, datasets, transforms)
        if version.appended:
            return examples.plus(joined(version.appended), version.cover)
        return examples

    @classmethod
    def _seat_together(
        cls,
        holders: list[Self],
        datasets: list[Dataset],
        transforms: list[Transform],
        kind: type[Client],
        setup: Setup,
    ) -> None:
        first = holders[0]
        before = first.seat.client if first.seat else None
        same_stage = before is not None and before.setup.key == setup.key
        if same_stage and len(holders) == 1:
            first._saved = first._work()
        same_rows = first._seated is first.data.data_version
        if before and (same_stage or not same_rows or before.examples.datasets != datasets):
            before = None
        examples = first._examples(setup, datasets, transforms)
        for holder in holders:
            holder.seat = None
        client = kind(setup, examples, before, first._make_solver)
        for member, holder in enumerate(holders):
            holder.seat, holder._seated = Seat(client, member), holder.data.data_version
        saved, first._saved = first._saved, None
        if saved and first._seated and saved.values["stage"] == setup.key:
            unchanged = saved.values["data"] == first._seated.id and not same_stage
            # Release 0.2 trained on the wild cells that are now emptied.
            if unchanged and (saved.values.get("cleaned") or not datasets[0].table.wild):
                client.restore(saved.arrays)
            else:
                client.carry_over(saved.arrays)

    def pull(self, request: PullData) -> Hello | DataAppended:
        if request.may_append and self.seat:
            transform = self.seat.client.examples.transforms[self.seat.member]
            if version := self.data.append(transform):
                self._told = _UNCHANGED
                self._announced = self._present_hello()
                return DataAppended(version.id, *version.row_counts())
        self.data.rebuild(withhold=rows_to_withhold(self.champion.unseen) * request.withhold)
        self._unusable = ""
        return self.hello()

    def can_outlast(self, error: FedmochaError) -> bool:
        """Rows that have never been of use are the user's to mend before the agent runs."""
        if isinstance(error, InputError):
            return self.data.has_fallback or self.model is not None
        return isinstance(error, TooLarge) and (
            error.fitting >= max(self._min_rows, 1) or self.data.has_fallback
        )

    def fall_back(self, error: FedmochaError, reason: str | None = None) -> Hello | None:
        if isinstance(error, TooLarge) and error.fitting >= max(self._min_rows, 1):
            _log.warning("training on only the newest %d rows, since %s", error.fitting, error)
            self._most_rows = error.fitting
            self._show_rows()
            self.data.rebuild()
            return self.hello()
        _log.warning("keeping the rows as they were: %s", error)
        self._unusable = reason or _discreet(error)
        self.data.fall_back()
        moved_on = self.data.data_version and self._has_moved_on(self._present_hello())
        return self.hello() if moved_on else None

    def screened(self, evaluation: Evaluation) -> Evaluation:
        if evaluation.test and evaluation.test.rows < min(self._min_rows, FEWEST_ROWS):
            return Evaluation(evaluation.train)
        return evaluation

    def _challenger(self, model: Model, offer: EvaluateRequest) -> Challenger:
        rows = len(self.data.data_version.rows) if self.data.data_version else 0
        basis = Basis(rows, offer.fleet_rows, offer.fleet_devices, offer.terms, offer.settled)
        return Challenger(model, basis, self.data.waiting, offer.divided)

    def challenge(self, model: Callable[[], Model], offer: EvaluateRequest) -> Challenge | None:
        if self.model is None:
            return None
        cover = self.data.maker.cover(self.data.version)
        return self.champion.challenge(self._challenger(model(), offer), cover)

    def keep(self, model: Model, offer: EvaluateRequest) -> bool:
        if offer.spread is not None and 0 <= offer.spread < math.inf:
            model = replace(model, spreads={"": offer.spread})
        taken = self.champion.consider(self._challenger(model, offer))
        self.model_revision += 1
        self.data.note_model()
        self._show_rows()  # If a trial has ended, the rows that were withheld for it are free.
        return taken

    def snapshot(self) -> Snapshot:
        work = self._work()
        return Snapshot(work.values | {"champion": self.champion.to_json()}, work.arrays)

    def _work(self) -> Snapshot:
        if self.seat is None and self._saved is not None:
            return self._saved
        values = {"salt": self._salt.hex(), "min_rows": self._min_rows}
        if self.seat is None or self._seated is None:
            return Snapshot(values | {"data": self.data.version, "stage": None}, {})
        client, version = self.seat.client, self._seated
        values |= {"data": version.id, "stage": client.setup.key, "cleaned": True}
        values["summarised"] = version.summarised
        return Snapshot(values, client.state() | {"known": self.data.known})


class _RowlessClient(Client):
    """For a device that has no rows yet. It only takes the fleet's model."""

    def __init__(self, setup: Setup, kind: type[Client], transform: Transform) -> None:
        self.setup, self._kind, self._transform = setup, kind, transform
        self.model_types = kind.model_types[:1]

    def fit(self, *work: Any) -> Any:
        raise PeerError("a device without rows was asked to fit")

    def evaluate(self, members: Sequence[int], payloads: Any, *, breakdown: bool) -> Any:
        return [Evaluation()]

    def model(self, member: int, payload: Any, name: str, meter: Meter) -> Model:
        return self._kind.fleet_model(self.setup, self._transform, payload, name)


def _discreet(error: FedmochaError) -> str:
    """An error may quote a cell or a path, and neither is to leave the device."""
    if isinstance(error, TooLarge):
        return f"its new rows are too many: {error}"
    row = re.search(r": row ([0-9]+)\b", str(error))
    place = f" at row {row[1]}" if row else ""
    return f"its new rows cannot be read{place}, so it keeps the last good ones; its log says why"
