"""The inner loops, which `deploy/build_kernels.py` compiles from `source`.

`compiled` has the functions of `solver.py`, `groups.py`, `trees.py` and `codes.py` that are not for
C alone.
"""

from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from typing import Any

import numpy as np

from fedmocha.core.errors import FedmochaError
from fedmocha.kernels.files import AVX2, BUILT, MODULE, PORTABLE, library_name


def _has_avx2() -> bool:
    """With fused multiplication and addition, as NumPy has found it."""
    config: Any = np.show_config(mode="dicts")
    extensions = config["SIMD Extensions"]
    found = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return "X86_V3" in found or {"AVX2", "FMA3"} <= found


def _load() -> Any:
    path = BUILT / library_name(AVX2 if _has_avx2() else PORTABLE)
    if not path.exists():
        raise FedmochaError(
            "the kernels have not been compiled from their present source: in the checkout, "
            "run `make kernels` or `pip install --editable .`"
        )
    loader = ExtensionFileLoader(f"{__name__}.{MODULE}", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = module_from_spec(spec)
    loader.exec_module(module)
    return module


compiled = _load()

SOLVER_STATE = np.dtype(compiled.state_fields())
"""One problem's running account: `State` in `source/structs.py`."""
