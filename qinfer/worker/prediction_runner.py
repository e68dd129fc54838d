"""Runs a checkpoint's prediction head, on the ranks of the first stage, which have the tables that it shares."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..model.batch import Batch, Chunk, Header
from ..planning.ranks import Cache
from .masks import upload
from .messages import Load
from .model_runner import ModelRunner
from .offload import LoadedWeights


class PredictionRunner(ModelRunner):
    """Each token also reads one row of the final states that the last step left, be that the model's or the head's."""

    def __init__(
        self, load: Load, loaded: LoadedWeights, caches: Mapping[int, Cache], main: ModelRunner, decoded_rows: int
    ) -> None:
        shared = main.backend, main._communicator, decoded_rows, main._states, main._model.tables
        super().__init__(load, loaded, caches, *shared)

    def launch(
        self,
        chunks: Sequence[Chunk],
        as_rows: bool = False,
        token_ids: Tensor | None = None,
        state_rows: Sequence[int] = (),
    ) -> Tensor | None:
        """The rows of the states go at the end of the batch. Tokens without one read the first."""
        header, body = self.pack(chunks, as_rows)
        rows = torch.tensor([*state_rows, *[0] * (header.tokens - len(state_rows))], dtype=torch.int32, device="cpu")
        header = header._replace(body_length=len(body) + len(rows), is_for_head=1)
        return self._send_and_run(header, torch.cat([body, rows]), token_ids)

    def _hidden_input(self, header: Header, batch: Batch, body: Tensor) -> Tensor:
        assert self._states is not None
        token_ids = batch.token_ids.cpu() if self.load.offloads_embedding else batch.token_ids
        embedded = self._communicator.all_reduce(self._model.tables.embed(token_ids))
        states = self._states.index_select(0, upload(body[-header.tokens :], self._device))
        return self._model.prediction_input(embedded, states)
