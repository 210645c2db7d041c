"""A table as the two cells of a database's row: a header in JSON, and its arrays end to end."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from fedmocha.data.stamps import held
from fedmocha.data.table import Declaration, Table, Text

_SPARSE = ("data", "indices", "indptr")


def pack(table: Table) -> tuple[str, bytes]:
    columns = [table.target, *table.text.values(), *table.grouped_by.values()]
    header = {
        "names": table.names,
        "text": list(table.text),
        "grouped_by": list(table.grouped_by),
        "levels": [tuple(each.levels) if isinstance(each, Text) else None for each in columns],
        "sparse": table.numbers.shape if table.sparse else None,
        "declared": {name: _said(each) for name, each in table.declared.items()},
        "declared_target": _said(table.declared_target),
        "unlabelled": table.unlabelled,
        "gaps": table.places is not None,
    }
    arrays = [each.codes if isinstance(each, Text) else each for each in columns]
    arrays += (
        [getattr(table.numbers, each) for each in _SPARSE] if table.sparse else [table.numbers]
    )
    file = io.BytesIO()
    for array in arrays if table.places is None else [*arrays, table.places]:
        np.save(file, array, allow_pickle=False)
    return json.dumps(header), file.getvalue()


def unpack(text: str, data: bytes) -> Table:
    """Version 1 of `rows.db` has only `names`, `text`, `levels` and `sparse` in its headers."""
    header, file = json.loads(text), io.BytesIO(data)
    target, *words = [
        np.load(file) if levels is None else Text(held(levels), np.load(file))
        for levels in header["levels"]
    ]
    numbers: Any = np.load(file)
    if header["sparse"]:
        from scipy.sparse import csr_array

        numbers = csr_array((numbers, np.load(file), np.load(file)), shape=header["sparse"])
    texts = len(header["text"])
    return Table(
        numbers,
        None if header["names"] is None else tuple(header["names"]),
        target,
        dict(zip(header["text"], words[:texts], strict=True)),
        declared={name: _declaration(each) for name, each in header.get("declared", {}).items()},
        declared_target=_declaration(header.get("declared_target", {})),
        grouped_by=dict(zip(header.get("grouped_by", ()), words[texts:], strict=True)),
        unlabelled=header.get("unlabelled", 0),
        places=np.load(file) if header.get("gaps") else None,
    )


def _said(declaration: Declaration) -> dict[str, Any]:
    unsaid = Declaration()
    return {k: value for k, value in asdict(declaration).items() if value != getattr(unsaid, k)}


def _declaration(said: Mapping[str, Any]) -> Declaration:
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in said.items()}
    return Declaration(**fields)
