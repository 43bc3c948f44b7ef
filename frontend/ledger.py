"""The open sequences: which wait here, which are in the core, and what each update means to them.

Only the dispatcher's thread uses a ledger. It sends nothing itself.
"""

import itertools
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from samebit.engine_core.protocol import Request, Update
from samebit.frontend.recovery import Ticket, charge_crash
from samebit.frontend.streams import Bell, Mailbox, ring


@dataclass(eq=False)
class WeightUpdate:
    """Stands in the backlog: it waits for all that came before it, and holds back the rest."""

    folder: str
    future: Future[None]
    crashes: int = 0


class Ledger:
    def __init__(self, max_num_seqs: int, max_waiting: int) -> None:
        self.backlog: deque[Ticket | WeightUpdate] = deque()
        self.sent: dict[int, Ticket] = {}  # by core id, oldest first
        self.num_opened = self.num_closed = 0
        self.prompt_tokens = self.generation_tokens = 0
        self._max_num_seqs = max_num_seqs
        self._room = max_num_seqs + max_waiting
        self._ids = itertools.count()
        self._num_suspects_sent = 0
        # Request ids may repeat, so each leads to any number of open jobs.
        self._by_request_id: dict[str, dict[tuple[Mailbox, int], list[Ticket]]] = {}
        self._to_abort: list[int] = []
        self._bells: list[Bell | None] = []

    @property
    def num_unsent(self) -> int:
        return self.num_opened - self.num_closed - len(self.sent)

    def open(self, mailbox: Mailbox) -> None:
        for index, job in enumerate(mailbox.jobs):
            choices = range(job.num_choices)
            tickets = [Ticket(next(self._ids), job, choice, mailbox, index) for choice in choices]
            self._by_request_id.setdefault(job.request_id, {})[mailbox, index] = tickets
            self.backlog += tickets
            self.num_opened += len(tickets)

    def take_requests(self, fingerprint: str) -> list[Request]:
        """Move from the backlog to the core as many sequences as may go now."""
        requests = []
        while self.backlog and isinstance(ticket := self.backlog[0], Ticket):
            if not ticket.is_done:
                room = 1 if ticket.is_suspect or self._num_suspects_sent else self._room
                if len(self.sent) >= room:
                    break
                requests.append(self._send(ticket, fingerprint))
            self.backlog.popleft()
        return requests

    def take_weight_update(self) -> WeightUpdate | None:
        if self.backlog and not self.sent and isinstance(update := self.backlog[0], WeightUpdate):
            self.backlog.popleft()
            return update
        return None

    def take_aborts(self) -> list[int]:
        ids, self._to_abort = self._to_abort, []
        return ids

    def wake_readers(self) -> None:
        if self._bells:
            bells, self._bells = self._bells, []
            ring(bells)

    def apply(self, updates: list[Update]) -> None:
        now = time.monotonic()
        for update in updates:
            if (ticket := self.sent.get(update.id)) is None:
                continue  # aborted, and the core had run ahead
            if ticket.crashes:
                self._num_suspects_sent -= ticket.is_suspect
                ticket.crashes = 0
            failure = None
            if update.finish_reason == "error":
                # Its tokens count first: they may hold a stop string that the core ran past.
                failure, update.finish_reason = update.error or "the engine gave no cause", None
            try:
                self._apply(ticket, update, now)
            except Exception as error:  # whatever it is, it must not reach the other requests
                self._end(ticket.mailbox, ticket.index, f"{type(error).__name__}: {error}")
            if failure is not None and not ticket.is_done:
                self._end(ticket.mailbox, ticket.index, failure)

    def abort(self, request_id: str) -> None:
        for mailbox, index in list(self._by_request_id.get(request_id, ())):
            self._end(mailbox, index)

    def cancel(self, mailbox: Mailbox) -> None:
        for index, job in enumerate(mailbox.jobs):
            # Ctrl-C can drop a stream that was never opened.
            if (mailbox, index) in self._by_request_id.get(job.request_id, ()):
                self._end(mailbox, index)

    def recall(self, cause: str) -> None:
        """The core is lost. What it held goes back to the head of the backlog."""
        tickets = charge_crash(list(self.sent.values()), self._max_num_seqs)
        self.sent, self._to_abort, self._num_suspects_sent = {}, [], 0
        self.backlog.extendleft(reversed(tickets))
        for ticket in tickets:
            if ticket.is_culprit and not ticket.is_done:
                failure = f"this request crashed the engine each time it ran, also alone: {cause}"
                self._end(ticket.mailbox, ticket.index, failure)

    def report_death(self, cause: str) -> None:
        self.wake_readers()
        for mailbox in {key[0] for jobs in self._by_request_id.values() for key in jobs}:
            mailbox.report_death(cause)
        self._by_request_id.clear()
        self.sent.clear()
        self.backlog.clear()

    def _send(self, ticket: Ticket, fingerprint: str) -> Request:
        job = ticket.job
        if not job.has_started:
            job.has_started, job.fingerprint = True, fingerprint
            self.prompt_tokens += len(job.prompt_token_ids)
        with ticket.mailbox.lock:
            request = job.request(ticket.choice, ticket.id)
        # Progress that the core had only gathered would be lost in the next crash too.
        request.urgent |= ticket.crashes > 0
        self._num_suspects_sent += ticket.is_suspect
        self.sent[ticket.id] = ticket
        return request

    def _apply(self, ticket: Ticket, update: Update, now: float) -> None:
        job, mailbox = ticket.job, ticket.mailbox
        num_before = job.num_generated
        with mailbox.lock:
            has_ended = job.apply(ticket.choice, update, now)
            if job.has_news:
                self._bells.append(mailbox.post(ticket.index))
        self.generation_tokens += job.num_generated - num_before
        if has_ended:
            self._close(ticket, in_core=update.finish_reason is None)
        if job.finished:
            self._forget(mailbox, ticket.index)

    def _end(self, mailbox: Mailbox, index: int, failure: str | None = None) -> None:
        """Abort a job, or fail it."""
        for ticket in self._forget(mailbox, index):
            if not ticket.is_done:
                self._close(ticket, in_core=True)
        job = mailbox.jobs[index]
        with mailbox.lock:
            if failure is None:
                job.abort()
            else:
                job.finished = True
            self._bells.append(mailbox.post(index, failure))

    def _close(self, ticket: Ticket, *, in_core: bool) -> None:
        ticket.is_done = True
        self.num_closed += 1
        if self.sent.pop(ticket.id, None) is not None:
            self._num_suspects_sent -= ticket.is_suspect
            if in_core:
                self._to_abort.append(ticket.id)

    def _forget(self, mailbox: Mailbox, index: int) -> list[Ticket]:
        request_id = mailbox.jobs[index].request_id
        jobs = self._by_request_id[request_id]
        tickets = jobs.pop((mailbox, index))
        if not jobs:
            del self._by_request_id[request_id]
        return tickets
