import os
from pathlib import Path

import pytest

# Tests run side by side, and small matrices gain nothing from threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets and solved problems that may lie beside the checkout."""
    folder = Path(os.environ.get("FEDMOCHA_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip(f"needs the public data sets in {folder / 'data'}")
    return folder
