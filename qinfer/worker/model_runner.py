"""Runs one rank's part of each step: the forward pass, as a captured graph if possible, and pipeline transfers."""

import bisect
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qkernels import Backend

from ..model.batch import Batch, Chunk, Header, pack_batch
from ..model.rank import Rank
from ..model.tables import Tables
from ..model.transformer import Transformer
from ..planning.ranks import Cache
from .communicator import Communicator
from .graph_runner import GraphRunner
from .masks import upload
from .messages import Load
from .offload import LoadedWeights


class ModelRunner:
    def __init__(
        self,
        load: Load,
        loaded: LoadedWeights,
        caches: Mapping[int, Cache],
        backend: Backend,
        communicator: Communicator,
        decoded_rows: int | None = None,
        states: Tensor | None = None,
        shared_tables: Tables | None = None,
    ) -> None:
        """The last two are for a prediction head: `states` gets the final state of each of a step's tokens."""
        self._states, self._is_last_stage = states, load.plan.shard.layers[-1] is not None
        self.load, self._spec, self.backend, self._communicator = load, load.spec, backend, communicator
        self._device, self._pools, self._is_first_stage = load.device, load.spec.pools, load.plan.shard.has_tables
        self._vocabulary_sizes = [len(vocabulary) for vocabulary in load.vocabularies]
        # If activations would overflow float16, only the matmuls' operands and attention's have that type.
        overflows = load.placement.dtype == torch.float16 and load.spec.family.outgrows_float16
        self._activation_dtype = torch.float32 if overflows else load.placement.dtype
        shares_routers = load.placement.may_round_apart(load.rank)
        own = backend, load.device, self._activation_dtype, load.plan.tp_rank
        rank = Rank(*own, communicator.all_reduce, shares_routers, loaded.expert_host)
        self._model = Transformer(load.plan, loaded.weights, caches, loaded.offloader, rank, shared_tables)
        self._graphs = self._make_graph_runner(decoded_rows)

    @property
    def replayed_sizes(self) -> Sequence[int]:
        return self._graphs.sizes

    def padded(self, rows: int) -> int:
        """Return the size at which a decoding step of this many rows runs."""
        return rows + self._graphs.padding(rows)

    def pack(self, chunks: Sequence[Chunk], as_rows: bool = False) -> tuple[Header, Tensor]:
        """Pack chunks, which come shortest first unless `as_rows`. A decode-only batch is padded to a captured size."""
        rows = sum(len(chunk.token_ids) for chunk in chunks) if as_rows else len(chunks)
        only_decodes = as_rows or len(chunks[-1].token_ids) == 1
        return pack_batch(chunks, self._pools, self._graphs.padding(rows) if only_decodes else 0, as_rows)

    def launch(self, chunks: Sequence[Chunk], as_rows: bool = False, token_ids: Tensor | None = None) -> Tensor | None:
        """From rank 0, run chunks on every rank. `token_ids`, on the device, take the place of the chunks' own."""
        return self._send_and_run(*self.pack(chunks, as_rows), token_ids)

    def forward(self, header: Header, body: Tensor, token_ids: Tensor | None = None) -> Tensor | None:
        """Run a packed batch. On rank 0, return any wanted logits, [rows, vocabulary], valid until the next step."""
        communicator, width = self._communicator, self._spec.hidden_size
        if replays := self._graphs.can_replay(header):
            batch = self._graphs.stage(header, body)
        else:
            batch = Batch.unpack(header, upload(body, self._device), self._pools)
        if header.fed_tokens and self._is_first_stage:
            self._feed(batch.token_ids[: header.fed_tokens], token_ids)
        hidden = self._hidden_input(header, batch, body)
        result = self._graphs.run(header, hidden) if replays else self._run_stage(batch, hidden, header.logit_count)

        # The stages form a ring, since the first has the head. If no logits are due, it starts the next step at once.
        wanted = header.logit_count
        returned = header.tokens if self.load.has_prediction_head else wanted
        if not self._is_last_stage:
            communicator.pass_batch_on(header, body)
            communicator.send_hidden(result)
        elif self._is_first_stage:
            return self._gathered_logits(result[:wanted]) if wanted else None
        elif returned:
            communicator.send_hidden(result[:returned])
        if not (self._is_first_stage and returned):
            return None
        last = communicator.receive_hidden(returned, width)
        if self._states is not None:
            last = self._keep_states(last).index_select(0, batch.logit_rows[:wanted])
        return self._gathered_logits(self._model.tables.head(last)) if wanted else None

    def _send_and_run(self, header: Header, body: Tensor, token_ids: Tensor | None) -> Tensor | None:
        if token_ids is not None:
            header = header._replace(fed_tokens=len(token_ids))
        self._communicator.send_batch(header, body)
        return self.forward(header, body, token_ids)

    def _feed(self, place: Tensor, token_ids: Tensor | None) -> None:
        """Give every rank of the stage rank 0's token ids, by an all-reduce: float32 holds them exactly."""
        own = place.new_zeros(len(place), dtype=torch.float32) if token_ids is None else token_ids.float()
        # NOT_FINITE is no row of the embedding. The host ends that sequence once it has read it.
        place.copy_(self._communicator.all_reduce(own.clamp_(min=0)))

    def _hidden_input(self, header: Header, batch: Batch, body: Tensor) -> Tensor | None:
        """Return the input hidden states if they come from another stage or the host, which a graph cannot capture."""
        tokens = header.tokens
        if not self._is_first_stage:
            return self._communicator.receive_hidden(tokens, self._spec.hidden_size)
        if self.load.offloads_embedding:
            token_ids = body[:tokens] if self.load.plan.offload.embedding_bytes else batch.token_ids
            return self._communicator.all_reduce(self._model.tables.embed(token_ids))
        return None

    def _run_stage(self, batch: Batch, hidden: Tensor | None, logit_count: int) -> Tensor:
        """Run the part of a step that a graph captures. Return this rank's logits or, in a pipeline, hidden states."""
        if hidden is None:
            hidden = self._communicator.all_reduce(self._model.tables.embed(batch.token_ids))
        hidden, layer_inputs = self._model.tables.split(hidden) if self._is_first_stage else (hidden, None)
        update = self._model.run_layers(hidden, batch, layer_inputs)
        if not self._is_last_stage or (self.load.has_prediction_head and not self._is_first_stage):
            return hidden.add_(update)
        rows = batch.logit_rows[:logit_count]
        wanted = hidden.index_select(0, rows).add_(update.index_select(0, rows))
        if self._states is not None:
            self._keep_states(hidden.add_(update))
        return self._model.tables.head(wanted) if self._is_first_stage and logit_count else wanted

    def _keep_states(self, hidden: Tensor) -> Tensor:
        assert self._states is not None
        self._states[: len(hidden)].copy_(self._model.tables.final_states(hidden))
        return hidden

    def _gathered_logits(self, own: Tensor) -> Tensor | None:
        return self._communicator.gather_logits(self._model.tables.capped(own), self._vocabulary_sizes)

    def _make_graph_runner(self, decoded_rows: int | None) -> GraphRunner:
        sizes = self._recordable_sizes()
        if decoded_rows:
            # Its buffers have a row for each sequence of the largest size.
            sizes = sizes[: bisect.bisect_left(sizes, decoded_rows) + 1]
        hidden = result = torch.empty(max(sizes, default=0), self._spec.embedded_width, device=self._device)
        if self._is_first_stage and self._is_last_stage:
            result = hidden.new_empty(len(hidden), len(self.load.plan.shard.vocabulary), dtype=self._activation_dtype)
        return GraphRunner(sizes, self._pools, self.backend, self._run_stage, hidden, result)

    def _recordable_sizes(self) -> tuple[int, ...]:
        """Return the batch sizes to capture.

        There are none with offloaded layers, whose copies use another stream and take far longer than the launches.
        """
        is_allowed = self.load.placement.replays and self._communicator.is_capturable
        waits = self._model.waits_for_host or self.load.offloads_layers
        return self.backend.replayed_sizes if is_allowed and not waits else ()
