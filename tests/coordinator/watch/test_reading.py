"""Reports of fleets written by hand, read as an operator would: on a desk, a phone and paper."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fedmocha.coordinator.member import OnlineMetrics
from fedmocha.coordinator.online_metrics import LiveScore
from fedmocha.coordinator.watch import report as reports
from fedmocha.core.figures import error_text
from fedmocha.core.job import Job
from fedmocha.core.metrics import Scores
from fedmocha.core.relationships import Relationships
from fedmocha.protocol.messages import ErrorSums
from support.processes import wait_until
from support.runs import device, record, scores, views_of, weightless

RANDOM = (107, 150, 188, 230, 275, 296)
DONE = {"phase": "finished", "converged": True, "live": False}
# What is cut off, and which of a chart's labels are the same or lie on each other.
FLAWS = """(() => {
    const all = (selector, within = document) => [...within.querySelectorAll(selector)];
    const box = (node) => node.getBoundingClientRect();
    const cut = all(".card table, .card .main-svg")
        .filter((node) => box(node).right > box(node.closest(".card")).right)
        .map((node) => `cut off in ${node.closest(".card").id}`);
    const clash = (a, b) => a.textContent === b.textContent
        || Math.max(Math.abs(box(a).y - box(b).y), Math.abs(box(a).right - box(b).right)) < 10;
    const axes = ["#timeline .ytick", "#errors .xtick", "#relationships .ytick"];
    const clashes = axes.flatMap((axis) => {
        const ticks = all(`${axis} text`);
        const bad = ticks.filter((a, i) => ticks.slice(0, i).some((b) => clash(a, b)));
        return ticks.length < 5 ? [`no labels at ${axis}`] : bad.map((a) => a.textContent);
    });
    return [...cut, ...clashes];
})()"""
ON_PAPER = f"""addEventListener("beforeprint", () => (window.printed = {{
    flaws: {FLAWS}, width: document.body.clientWidth, rows: find("#devices table").rows.length - 1,
}}))"""

# Plain words that lie on two lines.
BROKEN_WORDS = """(() => {
    const texts = document.createTreeWalker(find("main"), NodeFilter.SHOW_TEXT), broken = [];
    while (texts.nextNode()) {
        for (const { 0: word, index } of texts.currentNode.data.matchAll(/\\b[A-Za-z]{2,14}\\b/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, index);
            range.setEnd(texts.currentNode, index + word.length);
            if (range.getClientRects().length > 1) broken.push(word);
        }
    }
    return broken;
})()"""


def write(path, devices, **facts):
    records = [record(i, "r" * len(devices), 0.1**i) for i in (1, 2, 3)]
    path.write_text(reports.report(views_of(devices, records, **DONE | facts).run()), "utf-8")
    return path.as_uri()


def related(names):
    factor = np.random.default_rng(0).normal(size=(len(names), 3))
    return weightless(Relationships(tuple(names), False, np.zeros(len(names)), factor))


def names_in(page, selector="#devices"):
    return page.locator(f"{selector} .name").all_inner_texts()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """2,000 devices, of which six have random labels, and 43 others do better alone."""
    errors = np.random.default_rng(0).binomial(200, 0.1, 2000) / 200
    errors[list(RANDOM)] = 0.5
    alone = errors + 0.05
    alone[1000:1043] = errors[1000:1043] - 0.02
    devices = [
        device(f"d{i}", i, rows=50 + i, test=scores(own), baselines={"local": scores(theirs)})
        for i, (own, theirs) in enumerate(zip(errors, alone, strict=True))
    ]
    model, job = related([each.name for each in devices]), Job(loss="hinge", compare=True)
    path = tmp_path_factory.mktemp("large") / "report.html"
    url = write(path, devices, model=lambda: model, job=job, classes=("no", "yes"))
    return SimpleNamespace(url=url, views=views_of(devices, job=job, **DONE))


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """Long names that differ in the middle, a rare class, and trees chosen among many trials."""
    sides = ("north", "south", "north-east")
    names = [f"warehouse-{side}-sensor-{i}-temperature" for side in sides for i in range(10, 20)]
    test = Scores(100, 0.048, 0.5, 0.51, 0.1925, 0.1925, 0.6)
    rivals = dict.fromkeys(("local", "global", "intercepts"), replace(test, loss=0.19))
    devices = [device(name, i, test=test, baselines=rivals) for i, name in enumerate(names)]
    devices[0].notes = ("-9999 is read as empty in 'pulse'",)
    trials = [
        {"regularizer": "mixed", "scale": "rank", "shared": 2.0**i, "lam": lam, "error": i + lam}
        for i in range(1, 11)
        for lam in (0.01, 1.0)
    ]
    trials.append({"model": "trees", "error": 0.5, "chosen": True})
    job, model = Job(loss="logistic", model="trees", compare=True), related(names)
    facts = {"trials": trials, "gap": None, "classes": ("fine", "fault"), "cut_short": ["tuning"]}
    path = tmp_path_factory.mktemp("wordy") / "report.html"
    return write(path, devices, model=lambda: model, job=job, **facts)


def test_the_worst_devices_and_the_losers_of_a_large_fleet_are_named(large, page):
    page.goto(large.url)

    assert names_in(page)[:6] == [f"d{i}" for i in RANDOM]
    assert "far above the others' on 6 devices" in page.inner_text("#caution")
    assert "Loses to training alone on 43" in page.inner_text("#comparison")
    page.get_by_role("button", name="31 more").click()
    assert set(names_in(page, "#comparison")) < set(names_in(page))
    assert set(names_in(page)) == {f"d{i}" for i in range(1000, 1043)}
    page.get_by_role("button", name="Show all").click()
    page.get_by_role("button", name="Rows", exact=True).click()
    assert names_in(page)[:2] == ["d1999", "d1998"]


def test_every_device_is_found_and_the_report_lists_as_the_coordinator_does(large, page):
    page.goto(large.url)

    page.fill("#devices input", " D19 ")
    assert names_in(page)[0] == "d19"
    for _ in range(2):
        page.get_by_role("button", name="Show more").press("Enter")
    assert page.evaluate("document.activeElement.textContent") == names_in(page)[48]
    page.fill("#devices input", "")
    page.click("#devices .name")
    neighbour = names_in(page, "#device")[0]
    page.click("#device .name")
    assert page.inner_text("#device-name") == neighbour
    everyone = "[...Array(2000).keys()].map((i) => source.device(`d${i}`).neighbours.length)"
    assert page.evaluate(everyone) == [5] * 2000
    for match, order, lost_to in (
        ("1 ", "name", ""),
        ("", "-test_error", "local"),
        ("9", "rows", ""),
    ):
        choice = {"limit": 50, "match": match, "order": order, "lost_to": lost_to}
        page.evaluate("relist", choice)
        assert names_in(page) == [each.name for each in large.views.status(**choice).devices]


def test_the_list_goes_on_to_the_last_device_and_back(large, page):
    page.goto(large.url)
    page.get_by_role("button", name="Device", exact=True).click()
    for _ in range(2):
        page.get_by_role("button", name="Show more").click()

    seen = names_in(page)
    while page.get_by_role("button", name="Next").is_visible():
        page.get_by_role("button", name="Next").click()
        seen += names_in(page)

    assert seen == [f"d{i}" for i in range(2000)]
    assert "1,921 to 2,000 of 2,000" in page.inner_text("#devices .note")
    page.get_by_role("button", name="Previous").click()
    assert names_in(page)[0] == "d1728"
    page.get_by_role("button", name="Rows", exact=True).click()
    assert names_in(page)[0] == "d1999"


def test_a_search_finds_a_device_that_a_filter_had_hidden(large, page):
    page.goto(large.url)
    page.get_by_role("button", name="31 more").click()

    page.fill("#devices input", "d1999")

    assert names_in(page) == ["d1999"]


def test_a_devices_dialog_shows_the_measure_that_it_lost_by(wordy, page):
    page.goto(wordy)
    page.click("#comparison .name")

    rows = [
        each.split("\t") for each in page.locator("#device table").first.inner_text().split("\n")
    ]

    assert rows[:3] == [
        ["Model", "Log loss", "Error"],
        ["This job", "0.1925", "4.80%"],
        ["Training alone", "0.19", "4.80%"],
    ]


PHONE_FLAWS = """(() => {
    const shown = (row) => [...row.cells].filter((x) => x.offsetWidth && !x.matches(".why"));
    const tops = (row) => new Set(shown(row).map((cell) => cell.getBoundingClientRect().top));
    const wrapped = [...find("#devices table").rows].filter((row) => tops(row).size > 1);
    const spilt = [...document.querySelectorAll(".figures dd")].filter((each) =>
        each.scrollWidth > each.clientWidth || each.clientHeight > 30);
    return [...wrapped, ...spilt].map((each) => each.innerText);
})()"""


@pytest.fixture
def crowded(tmp_path):
    """A live error beside the test's, and an objective of twelve digits."""
    online = OnlineMetrics(live=LiveScore(blocks=(ErrorSums(50, 5e12),)))
    test = Scores(50, 312_345.6, None, None)
    devices = [device(f"store-{i}", i, test=test, online=online) for i in range(5)]
    return write(tmp_path / "report.html", devices, job=Job(loss="squared"), primal=6.776245e11)


def test_on_a_phone_a_row_keeps_to_one_line_and_a_figure_to_its_box(crowded, page):
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(crowded)

    assert "Live RMSE" in page.inner_text("#devices thead")
    assert page.evaluate(PHONE_FLAWS) == []


@pytest.mark.slow
def test_so_it_does_in_firefox_which_also_turns_pages(crowded, large, firefox):
    firefox.goto(crowded, width=360)
    assert firefox.evaluate(PHONE_FLAWS) == []

    firefox.goto(large.url)
    for selector in (*[".more"] * 3, "[data-field=rows]", ".more"):
        firefox.evaluate(f"find('#devices {selector}').click()")
    assert firefox.evaluate("find('#devices .name').innerText") == "d1807"


def test_firefox_too_clears_a_filter_and_shows_the_deciding_measure(large, wordy, firefox):
    firefox.goto(large.url)
    firefox.evaluate("find('#comparison .filter').click()")
    assert "d7" not in firefox.evaluate("find('#devices table').innerText").split()

    firefox.evaluate("find('#devices input').value = 'd7'")
    firefox.evaluate("find('#devices input').dispatchEvent(new Event('input', {bubbles: true}))")
    wait_until(lambda: firefox.evaluate("find('#devices .name').innerText") == "d7")

    firefox.goto(wordy)
    firefox.evaluate("find('#comparison .name').click()")
    wait_until(lambda: "training alone" in firefox.evaluate("find('#device').innerText").lower())
    assert "log loss" in firefox.evaluate("find('#device').innerText").lower()


def test_no_word_breaks_on_a_phone_and_paper_repeats_the_headings(crowded, page):
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(crowded)

    assert page.evaluate(BROKEN_WORDS) == []
    page.emulate_media(media="print")
    assert page.evaluate("getComputedStyle(find('#devices thead')).display") == "table-header-group"


def test_past_the_limit_a_device_still_has_its_figures(tmp_path, page, monkeypatch):
    monkeypatch.setattr(reports, "MOST_IN_FULL", 1)
    errors = [Scores(9, error, None, None) for error in (19547.3, 123.456, 0.00001234)]
    devices = [device(f"d{i}", i, test=each) for i, each in enumerate(errors)]

    page.goto(write(tmp_path / "report.html", devices, job=Job(loss="squared")))

    shown = page.locator("#devices td:nth-child(3)").all_inner_texts()
    assert shown == [error_text(each.error, "RMSE") for each in errors]
    assert shown == ["19,547", "123.5", "0.00001234"]
    page.get_by_role("button", name="d1").click()
    assert "123.5" in page.inner_text("#device") and "only the worst" in page.inner_text("#device")


def test_a_rare_class_a_verdict_and_a_model_without_weights_are_told_plainly(wordy, page):
    page.goto(wordy)

    assert "Hardly better than chance" in page.inner_text("#caution")
    assert page.locator("#figures dd").all_inner_texts()[:4] == [
        "4.80%",
        "50.00%",
        "0.5100",
        "0.1925",
    ]
    assert "cut tuning short" in page.inner_text("#progress.warning")
    assert "not linear" in page.inner_text("#columns")
    assert "3,000 rows of 30 of 30 devices. Cut short" in page.inner_text("#benefit")
    assert "-9999 is read as empty" in page.inner_text("#devices")
    assert "Chose trees, of 21 tried" in page.inner_text("#tuning")
    assert "mixed, scale rank, shared 2" in page.inner_text("#tuning table")
    colours = "(keys) => keys.map((key) => getComputedStyle(key, '::before').backgroundColor)"
    assert len(set(page.locator("#tuning .key").evaluate_all(colours))) == 8


def test_long_names_can_be_told_apart_on_a_phone_and_nothing_is_cut_off_in_print(wordy, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    page.goto(wordy)

    assert page.evaluate(FLAWS) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#devices tr").nth(1).inner_text().split()[:3] == [
        "warehouse-north-sensor-10-temperature",
        "ok",
        "4.80%",
    ]
    page.evaluate(ON_PAPER)
    page.pdf()
    assert page.evaluate("printed") == {"flaws": [], "width": 680, "rows": 30}
    page.emulate_media(media="print")
    looks = "[getComputedStyle(find('.legend li')).printColorAdjust, colour('card')]"
    assert page.evaluate(looks) == ["exact", "#ffffff"]


def test_firefox_shows_and_prints_the_report(wordy, firefox):
    firefox.goto(wordy, width=390)

    assert "Hardly better than chance" in firefox.evaluate("document.body.innerText")
    assert firefox.evaluate(FLAWS) == []
    assert firefox.pdf().startswith(b"%PDF")
    firefox.evaluate(ON_PAPER)
    firefox.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert firefox.evaluate("printed") == {"flaws": [], "width": 680, "rows": 30}
