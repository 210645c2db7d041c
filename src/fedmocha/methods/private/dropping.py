"""Rows that leave a private device by order, or for lack of room. The ledger goes on knowing them
by their hashes, and neither misses them nor holds their cells."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.data.row_hashes import NO_HASHES, pairing
from fedmocha.data.table import Table
from fedmocha.methods.private.client import Account
from fedmocha.methods.private.declared import Declared
from fedmocha.methods.private.ledger import Ledger
from fedmocha.preprocessing.kinds.time import read_times, time_columns
from fedmocha.preprocessing.windows import parse_window


def after_forgetting(ledger: Ledger, gone: list[Table] | None) -> Ledger:
    """With no cell of any row. None stands for all of the device's rows."""
    hashes = [ledger.rows.watched] if gone is None else [NO_HASHES]
    for table in gone or ():
        # Whether the device has a `positive=` is not known here, so both readings are taken.
        for positive in (None,) if table.declared_target.values else (None, "1"):
            with suppress(InputError):
                hashes.append(Declared(table, ledger.window or "", positive).protect(table).hashes)
    rows = ledger.rows.unwatched(np.concatenate(hashes))
    return replace(ledger, rows=replace(rows, cells=np.full_like(rows.cells, np.inf)))


def let_go(account: Account, window: str, positive: str | None, oldest: Table) -> int:
    """How many of these rows, from the first, the fleet has no more use for. The ledger does not
    miss those."""
    ledger, present = account.ledger, account.rows
    if present is None:
        return 0
    declared, spent = Declared(oldest, window, positive), ledger.rows
    if window:
        # A slot that has yet to be spent would change with any row that it lost.
        in_use = spent.unknown(present) | np.isin(present.hashes, ledger.batch)
        seconds = read_times(oldest, time_columns(oldest)[0])[0]
        slots = np.floor(seconds / parse_window(window).seconds)
        needed = np.flatnonzero(slots >= present.origins[in_use].min(initial=np.inf))
    else:
        rows = declared.protect(oldest)
        in_use = spent.unknown(rows) | (pairing(ledger.batch, rows.hashes) >= 0)
        needed = rows.origins[in_use].astype(np.intp)
    count = int(needed.min(initial=len(oldest)))
    if count:
        gone = declared.protect(oldest.take(slice(count))).hashes
        account.keep(replace(ledger, rows=spent.unwatched(gone)))
    return count
