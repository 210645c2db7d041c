"""Models and exports that a release wrote: they predict as they did then, on odd rows too."""

import io
import json
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from fedmocha.api import load_model
from fedmocha.cli.main import main
from fixtures.resumed import label_of, recorded
from support.manual import examples

# The recorded streams have four rows a second.
ROWS_A_SECOND = 4


@pytest.fixture(params=recorded("models/*"), ids=label_of)
def folder(request):
    return request.param


def predictions_in(folder):
    """What `fedmocha predict` wrote, by device. None is the fleet's mean model."""
    files = sorted((folder / "predictions").iterdir())
    assert len(files) == 2
    return {None if file.stem == "mean" else file.stem: pd.read_csv(file) for file in files}


def scores_in(predictions):
    """Rows × scores. A quantity is its own score."""
    scores = predictions.filter(regex="^score")
    return (predictions if scores.empty else scores).to_numpy()


def rows_in(folder):
    """As a program has them: numbers, words, lists, `datetime`s and None."""
    readers = {"when": datetime.fromisoformat, "embedding": json.loads}
    return [
        {
            name: None if pd.isna(cell) else readers[name](cell) if name in readers else cell
            for name, cell in row.items()
        }
        for row in pd.read_csv(folder / "rows.csv").to_dict("records")
    ]


def test_the_command_predicts_as_it_did(folder, capsys):
    for device, expected in predictions_in(folder).items():
        whose = ["--device", device] if device else []
        assert main(["predict", str(folder), str(folder / "rows.csv"), *whose]) == 0
        found = pd.read_csv(io.StringIO(capsys.readouterr().out))
        pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=1e-6, atol=1e-6)


def test_a_program_predicts_as_the_command_did(folder):
    model, rows = load_model(folder), rows_in(folder)
    is_stream = "window" in json.loads((folder / "export.json").read_text())
    for device, expected in predictions_in(folder).items():
        scores = pytest.approx(scores_in(expected), rel=1e-5, abs=1e-5)
        assert model.decision_function(rows, device).reshape(len(rows), -1) == scores
        if not is_stream:
            # A single row may take a shorter way.
            one_by_one = [model.decision_function(row, device).ravel() for row in rows]
            assert np.array(one_by_one) == scores


def assert_scored_as_recorded(export, folder):
    manual, rows = examples("models.md"), rows_in(folder)
    places = range(len(rows))
    if window := export.get("window"):
        # The manual's scorer takes one whole window, and its centre row has that window's score.
        size = window["rows"] or round(window["seconds"] * ROWS_A_SECOND)
        stream, starts = pd.DataFrame(rows)[["x", "y"]], range(0, len(rows) - size, size)
        rows = [manual["window_row"](export, stream[i : i + size].to_dict("list")) for i in starts]
        places = [start + size // 2 for start in starts]
    for device, recorded_predictions in predictions_in(folder).items():
        expected = recorded_predictions.iloc[list(places)]
        found = [manual["predict"](export, row, device) for row in rows]
        if export["classes"]:
            assert found == expected.prediction.tolist()
            # Without its classes, the scorer returns the first score.
            found = [manual["predict"](export | {"classes": []}, row, device) for row in rows]
        assert found == pytest.approx(scores_in(expected)[:, 0], rel=1e-4, abs=1e-4)


def test_the_manuals_scorer_scores_the_recorded_export(folder):
    assert_scored_as_recorded(json.loads((folder / "export.json").read_text()), folder)


def test_a_new_export_of_the_recorded_model_scores_the_same(folder, capsys):
    assert main(["export", str(folder)]) == 0
    assert_scored_as_recorded(json.loads(capsys.readouterr().out), folder)


def test_the_recordings_have_each_version_of_export_and_a_negative_count():
    exports = [json.loads(path.read_text()) for path in recorded("models/*/export.json")]
    assert {each["version"] for each in exports} >= {1, 2, 3}
    assert predictions_in(recorded("models/counts")[0])[None].prediction.min() < 0
