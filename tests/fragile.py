"""Real cores on threads, behind a replica that loses them on cue."""

import threading

from samebit.engine_core.protocol import Add, Failed, Ready, Updates
from samebit.frontend.core_client import startup, supervisor
from samebit.frontend.core_client.replica import CoreLost, Replica


class Cores:
    """Every replica so far, and the cues for losing one."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(startup, "Replica", self.connect)
        monkeypatch.setattr(supervisor, "_PAUSE_SECONDS", 0)
        self.all = []
        self.lose_on_send = lambda message: False
        self.lose_on_receive = lambda message: False
        self.start_failure = None
        self.launch_failure = None
        self.may_be_ready = threading.Event()
        self.may_be_ready.set()

    def kill(self):
        self.all[-1].lose()

    def connect(self, config, *, multiprocess, leftovers):
        if self.launch_failure:
            raise self.launch_failure
        self.all.append(replica := FragileReplica(self, config))
        return replica


class FragileReplica(Replica):
    def __init__(self, cores, config):
        self.cores, self.config, self.is_lost, self.last_message = cores, config, False, None
        self.added = []  # the lists of requests that this core was given
        self.num_updates = 0
        super().__init__(config, multiprocess=False)

    def lose(self):
        self.is_lost = True
        self.wake()

    def send(self, message):
        if isinstance(message, Add):
            self.added.append(message.requests)
            for request in message.requests:
                request.urgent = True  # one message a step, so that a cue can count steps
        if self.cores.lose_on_send(message):
            self.lose()
        super().send(message)

    def receive(self):
        message = self.last_message = super().receive()
        if isinstance(message, Ready):
            assert self.cores.may_be_ready.wait(60)
        if isinstance(message, Ready) and self.cores.start_failure:
            return Failed(self.cores.start_failure)
        self.num_updates += isinstance(message, Updates)
        if self.is_lost or self.cores.lose_on_receive(message):
            raise CoreLost("killed on cue")
        return message
