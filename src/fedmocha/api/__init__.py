"""fedmocha inside another program: be a device, or predict with a model."""

import logging
from typing import TYPE_CHECKING, Any

from fedmocha.api.predictor import Predictor, load_model
from fedmocha.core.errors import FedmochaError, InputError

if TYPE_CHECKING:
    from fedmocha.api.device import Device

__all__ = ["Device", "FedmochaError", "InputError", "Predictor", "load_model"]

# Otherwise Python would write warnings to standard error for a program that has set up no log.
logging.getLogger("fedmocha").addHandler(logging.NullHandler())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """A program that only predicts loads neither gRPC nor the kernels."""
        if name != "Device":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from fedmocha.api.device import Device

        return Device
