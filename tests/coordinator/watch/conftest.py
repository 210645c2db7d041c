import shutil

import pytest

from support.firefox import running_firefox


@pytest.fixture(scope="module")
def browser():
    # By the module, since Playwright keeps an event loop running that other tests would trip on.
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs Chromium on PATH")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, opens a dialog, breaks the policy or asks elsewhere."""
    page, faults, origins = browser.new_page(), [], set()
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert not faults
    assert len(origins) == 1


@pytest.fixture
def firefox(tmp_path_factory):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if program is None:
        pytest.skip("needs Firefox on PATH")
    with running_firefox(program, tmp_path_factory.mktemp("firefox")) as firefox:
        yield firefox
    assert not firefox.errors
