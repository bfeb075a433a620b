"""An export that is ready to be searched, with keys and Arrow columns on either side."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data import Batch, to_batch
from embedloom.errors import InputError
from embedloom.retrieval.catalogue import KeyIndex
from embedloom.retrieval.exports import TreeExport
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.search import Found, search
from embedloom.training.devices import explained_memory

_NARROWEST_DEFAULT_BEAM = 400


class Searcher:
    def __init__(self, export: TreeExport, device: torch.device) -> None:
        self.export, self.device, self._head = export, device, export.head(device)
        with explained_memory("It must hold the vector of every node: search on the CPU"):
            self._vectors = torch.from_numpy(export.vectors).to(device)
        self.known = KeyIndex(np.append(export.catalogue.keys, export.removed))

    @torch.no_grad()
    def search(
        self, keys: pa.LargeListArray, features: Any, top: int, beam: int, exclude_seen: bool
    ) -> Found:
        bounds = keys.offsets.to_numpy()
        leaves = self.known.find(keys.flatten().to_numpy())
        histories = Histories.of(leaves, bounds - bounds[0], None)
        return search(
            self._head.scorer,
            self.export.catalogue.tree,
            self._vectors,
            histories,
            self._head.user_features(self._encoded(features, len(keys)), self.device),
            excluded=histories if exclude_seen else None,
            top=top,
            beam=beam,
        )

    def columns(self, found: Found) -> tuple[pa.Array, pa.Array]:
        """Lists of ids and of scores."""
        real = found.leaves >= 0
        bounds = np.append(0, real.sum(axis=1).cumsum()).astype(np.int32)
        ids = self.export.catalogue.ids.take(found.leaves[real])
        ids = ids.cast(pa.string()) if ids.type == pa.large_string() else ids
        return pa.ListArray.from_arrays(bounds, ids), pa.ListArray.from_arrays(
            bounds, found.scores[real]
        )

    def _encoded(self, features: Any, rows: int) -> Batch | None:
        schema = self.export.users
        if not schema.columns:
            if features is not None and len(features):
                raise InputError("the model was trained without user features")
            return None
        if features is None:
            raise InputError(
                f"the model needs the user features {[c.name for c in schema.columns]}"
            )
        batch = to_batch(features, schema)
        if len(batch) != rows:
            raise InputError(f"there are {rows} histories, but features for {len(batch)} users")
        return batch


def checked_beam(top: int, beam: int | None) -> int:
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    if beam is not None and beam < top:
        raise InputError(f"a beam of {beam} cannot hold the top {top}: widen it, or lower top")
    return beam or max(2 * top, _NARROWEST_DEFAULT_BEAM)
