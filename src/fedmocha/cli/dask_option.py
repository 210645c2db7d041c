"""`--dask`."""

from typing import TYPE_CHECKING

from fedmocha.core.errors import FedmochaError

if TYPE_CHECKING:
    from distributed import Client


def dask_client(address: str) -> "Client":
    from distributed import Client

    try:
        return Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise FedmochaError(f"cannot reach a Dask scheduler at {address}: {error}") from error
