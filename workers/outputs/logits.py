"""The output matrix. Logits exist for one slice of rows at a time, so their memory is bounded."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from samebit.kernels.interface import Buffer
from samebit.workers.adapters import Adapters
from samebit.workers.graph.values import Value
from samebit.workers.loading.weights import Weights
from samebit.workers.outputs.results import Download
from samebit.workers.program import RowFunction
from samebit.workers.protocol import Outputs, TokenScores


class Query(NamedTuple):
    """Asks for the scores of one position."""

    row: int  # of `Logits.values`
    token_row: int  # of the buffer that has the position's own token
    num_top: int
    outputs: Outputs


class Logits:
    def __init__(
        self,
        weights: Weights,
        function: Callable[[Value], Value],
        states: Buffer,
        slice_rows: int,
        adapters: Adapters | None = None,
    ) -> None:
        self._backend = weights.backend
        self._states = states
        self.slice_rows = slice_rows
        # The second half is spare: it keeps the raw values of rows that are about to be changed.
        self._compute = RowFunction(function, states.shape[1], weights, 2 * slice_rows, adapters)
        self.values = self._compute.output

    def slices(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yields ranges of the final states, each while its logits lie at the start of `values`."""
        for first in range(start, stop, self.slice_rows):
            last = min(first + self.slice_rows, stop)
            self._compute(self._states[first:last], first)
            yield first, last

    def warm_up(self, num_rows: int) -> None:
        """Computes one slice of up to that many rows, whatever their states hold."""
        self._compute(self._states[: min(num_rows, self.slice_rows)])

    def keep_raw(self, rows: Sequence[int], first_spare_row: int) -> None:
        spare = self.values[first_spare_row : first_spare_row + len(rows)]
        self._backend.copy_rows(spare, self.values[:first_spare_row], index=self._on_device(rows))

    def score(self, queries: Sequence[Query], tokens: Buffer) -> Callable[[], list[TokenScores]]:
        """Scores `tokens`, int32 [n, 1]. Call the result to wait for each query's answer."""
        # Queries of one shape go together, so that none is padded to another's width.
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, query in enumerate(queries):
            groups[len(query.outputs.logprob_token_ids), query.num_top].append(index)
        downloads = [
            (indices, self._score_alike([queries[index] for index in indices], tokens))
            for indices in groups.values()
        ]

        def wait() -> list[TokenScores]:
            scores: dict[int, TokenScores] = {}
            for indices, fields in downloads:
                answers = map(TokenScores, *(download().tolist() for download in fields))
                scores.update(zip(indices, answers, strict=True))
            return [scores[index] for index in range(len(queries))]

        return wait

    def _score_alike(self, queries: list[Query], tokens: Buffer) -> list[Download]:
        backend, first = self._backend, queries[0]
        num_given = 1 + len(first.outputs.logprob_token_ids)
        shape = (len(queries), num_given + first.num_top)
        ids, ranks = backend.zeros(shape, "int32"), backend.zeros(shape, "int32")
        values = backend.zeros(shape, "float32")
        token_rows = self._on_device([query.token_row for query in queries])
        backend.copy_rows(ids[:, :1], tokens, index=token_rows)
        if num_given > 1:
            listed = [query.outputs.logprob_token_ids for query in queries]
            backend.upload(ids[:, 1:num_given], np.array(listed, np.int32))
        backend.logprobs(
            ids,
            values,
            ranks,
            self.values,
            np.array([query.row for query in queries], np.int32),
            num_given=num_given,
            num_top=np.full(len(queries), first.num_top, np.int32),
            normalize=np.array([q.outputs.logprobs_mode.endswith("logprobs") for q in queries]),
        )
        return [backend.download(field) for field in (ids, values, ranks)]

    def _on_device(self, values: Sequence[int]) -> Buffer:
        buffer = self._backend.zeros((len(values),), "int32")
        self._backend.upload(buffer, np.array(values, np.int32))
        return buffer
