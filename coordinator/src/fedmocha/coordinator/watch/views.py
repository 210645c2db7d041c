"""A run as the messages of `status.proto`. Nothing is computed until someone asks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedmocha.coordinator.history import Outcome, RoundRecord
from fedmocha.coordinator.member import Member
from fedmocha.coordinator.online_metrics import error_of
from fedmocha.coordinator.results.horizons import by_horizon
from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.watch import columns, findings, mistakes, wording
from fedmocha.coordinator.watch.cache import Rationed
from fedmocha.coordinator.watch.relations import evenly, neighbours
from fedmocha.coordinator.watch.survey import ORDERS, Survey
from fedmocha.coordinator.watch.trend import Trend, trend
from fedmocha.core.errors import InputError
from fedmocha.core.metrics import Scores
from fedmocha.core.relationships import Relationships
from fedmocha.core.words import listing, natural, quote
from fedmocha.models.model import Model
from fedmocha.protos.v1 import status_pb2 as pb

LARGEST_PAGE = 1_000
TIMELINE_ROWS = 40
_ERROR_ROWS = 60
_HORIZONS_NOTE = (
    "The RMSE on each device's latest history, by a model that had not seen it, beside repeating "
    "the last value and the last season. Held is how often the 90% intervals held the value."
)
_LETTERS = ".rplm"  # By `Outcome`.


class Views:
    def __init__(self, run: Callable[[], Run]) -> None:
        self.run = run
        self._survey = Rationed(lambda: Survey(run()))
        self._model = Rationed(lambda: run().model())
        self._effects = Rationed(self._weigh)

    def stage(self) -> object:
        """Changes when a view that is kept would mislead, and not merely lag."""
        run = self.run()
        return run.phase, run.activity, run.converged, len(run.devices)

    def survey(self) -> Survey:
        return self._survey.get(self.stage())

    def model(self) -> Model | None:
        return self._model.get(self.stage())

    def relationships(self) -> Relationships | None:
        model = self.model()
        return model.relationships if model else None

    def _weigh(self) -> columns.Effects | columns.Splits | None:
        model = self.model()
        if model is None or columns.why_none(self.run(), model):
            return None
        return columns.weigh(model, self.run().words)

    def status(
        self, offset: int = 0, limit: int = 0, match: str = "", order: str = "", lost_to: str = ""
    ) -> pb.FleetStatus:
        if order and order.removeprefix("-") not in ORDERS:
            raise InputError(f"order must be one of {listing(list(ORDERS))}, not {quote(order)}")
        run, survey = self.run(), self.survey()
        # Nobody knows when an absent device will be back.
        moving = run.phase == "training" and not (survey.absent or survey.states["asleep"])
        laps = run.laps()
        heading = trend(run.history, run.job.tol) if moving else Trend()
        listed = survey.listed(match, order, lost_to)
        return pb.FleetStatus(
            phase=run.phase,
            activity=run.activity,
            converged=run.converged,
            round=run.round,
            gap=run.gap,
            primal=run.primal,
            dual=run.dual,
            tolerance=run.job.tol,
            sigma_prime=run.sigma_prime,
            deadline=None if run.deadline == math.inf else run.deadline,
            seconds=run.seconds,
            seconds_left=heading.seconds_left,
            bytes_up=run.bytes_up,
            bytes_down=run.bytes_down,
            test_error=survey.test.error if survey.test else None,
            error_measure=run.error_measure,
            job=run.report.job_text(),
            expected_devices=run.expected,
            device_count=len(survey.ranked),
            connected_devices=survey.connected,
            states=survey.states,
            quality=findings.model(run, survey),
            validation_error=run.validated.error if run.validated else None,
            progress=findings.progress(run, survey, heading),
            health=findings.health(run, survey),
            benefit=findings.benefit(run, survey),
            matching_devices=len(listed),
            devices=map(survey.describe, listed[offset : offset + limit]),
            baselines=survey.baselines,
            classes=run.classes,
            notes=survey.notes,
            about=wording.about(run, survey),
            caution=findings.caution(run, survey),
            train=survey.train,
            test=survey.test,
            comparison_measure=survey.comparison.measure if survey.comparison else "",
            compared=survey.compared,
            simulated=run.simulated,
            live_error=survey.live_error,
            drifted_devices=len(survey.drifted),
            drift=findings.drift(run, survey),
            agreements=run.agreements,
            laps=laps.finished if laps else None,
            heard_devices=laps.heard if laps else None,
            panels=() if survey.ended_without_model else run.report.panels,
            **survey.method_status,
        )

    def history(self, devices: int = TIMELINE_ROWS) -> pb.RunHistory:
        run = self.run()
        recent = run.history.recent
        # By name, so that rows stay where they are as the ranking shifts.
        worst = sorted(self.survey().ranked[:devices], key=lambda device: natural(device.name))
        timeline = pb.Timeline(
            rounds=[each.round for each in recent],
            rows=[
                pb.TimelineRow(name=each.name, outcomes=_letters(recent, each)) for each in worst
            ],
            replied=[each.outcomes.count(Outcome.REPLIED) for each in recent],
            partial=[each.outcomes.count(Outcome.PARTIAL) for each in recent],
            late=[each.outcomes.count(Outcome.LATE) for each in recent],
            missing=[each.outcomes.count(Outcome.MISSING) for each in recent],
        )
        return pb.RunHistory(
            rounds=map(round_message, run.history.curve()),
            timeline=timeline,
            trials=map(_trial, run.trials),
            tuning_measure=run.tuning_measure,
            validation=(
                pb.ValidationPoint(trees=trees, error=error)
                for trees, error in run.report.validation_curve()
            ),
            live=(
                pb.LivePoint(time=time, rows=t.rows, error=error_of(t, classes=bool(run.classes)))
                for time, t in run.live_curve
            ),
        )

    def errors(self) -> list[pb.DeviceStatus]:
        """The scored devices from the highest error down; of a large fleet, an even sample."""
        survey = self.survey()
        pairs = [(survey.error(each), each) for each in survey.ranked]
        scored = [(-error, each.number, each) for error, each in pairs if error is not None]
        scored.sort(key=lambda entry: entry[:2])
        return [survey.describe(scored[i][2]) for i in evenly(len(scored), _ERROR_ROWS)]

    def insights(self) -> pb.Insights:
        found, run = pb.Insights(), self.run()
        if effects := self._effects.get(self.stage()):
            found.columns.extend(effects.of_fleet())
        found.columns_note = effects.note if effects else columns.why_none(run, self.model())
        if run.classes and (tests := self.survey().tests):
            confused, found.classes_note = mistakes.confusions(tests, run.classes)
            bins, found.calibration_note = mistakes.calibration(tests, run.classes)
            found.classes.extend(confused)
            found.calibration.extend(bins)
        elif run.classes:
            hint = "" if run.job.test_fraction else "`test_fraction=0.25` holds some out."
            note = f"No test rows have been scored. {run.report.why_no_test_rows or hint}"
            found.classes_note = found.calibration_note = note.strip()
        if run.steps_ahead:
            bands = by_horizon(self.survey().tests, run.steps_ahead)
            found.horizons.extend(pb.HorizonErrors(**each) for each in bands)
            found.horizons_note = _HORIZONS_NOTE if bands else "No test rows have been scored yet."
        return found

    def details(self, devices: Sequence[Member]) -> list[pb.DeviceDetail]:
        recent = self.run().history.recent
        survey, nearest = self.survey(), self._neighbours(devices)
        effects = self._effects.get(self.stage())
        return [
            pb.DeviceDetail(
                status=survey.describe(device),
                outcomes=_letters(recent, device),
                train=_scores(device.scores.train),
                test=_scores(device.scores.test),
                compared=survey.figures_of(device),
                neighbours=nearest.get(device.name),
                departures=effects.departures(device.name) if effects else (),
            )
            for device in devices
        ]

    def _neighbours(self, devices: Sequence[Member]) -> dict[str, list[pb.Neighbour]]:
        relationships, tasks = self.relationships(), self.run().job.tasks or {}
        if relationships is None:
            return {}
        places = {task: row for row, task in enumerate(relationships.names)}
        rows = {each.name: places.get(tasks.get(each.name, each.name)) for each in devices}
        known = {name: row for name, row in rows.items() if row is not None}
        found = neighbours(relationships, np.array(list(known.values()), np.int64))
        return dict(zip(known, found, strict=True))


def _letters(records: Iterable[RoundRecord], device: Member) -> str:
    number = device.number
    return "".join(
        _LETTERS[each.outcomes[number] if number < len(each.outcomes) else Outcome.ABSENT]
        for each in records
    )


def round_message(record: RoundRecord) -> pb.Round:
    return pb.Round(**{name: getattr(record, name) for name in pb.Round.DESCRIPTOR.fields_by_name})


def _scores(scores: Scores | None) -> pb.DeviceScores | None:
    shown = pb.DeviceScores.DESCRIPTOR.fields_by_name
    return pb.DeviceScores(**{name: getattr(scores, name) for name in shown}) if scores else None


def _trial(trial: Mapping[str, Any]) -> pb.Trial:
    known = {name: trial[name] for name in trial.keys() & pb.Trial.DESCRIPTOR.fields_by_name}
    return pb.Trial(**known, label=wording.trial_label(trial))
