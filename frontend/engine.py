"""What `LLM` and `AsyncLLM` share: starting the core, handing it jobs, and ending it."""

import os
import threading
import weakref
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from samebit.engine_core.protocol import CoreConfig, Failed, Ready
from samebit.frontend import model_files
from samebit.frontend.connection import Connection, CoreLost
from samebit.frontend.dispatcher import Dispatcher
from samebit.frontend.engine_args import EngineArgs, multiprocessing_is_on
from samebit.frontend.errors import EngineDeadError, QueueFullError, RequestError
from samebit.frontend.jobs import Job
from samebit.frontend.params import SamplingParams
from samebit.frontend.preparer import Preparer
from samebit.frontend.prompt_reader import PromptReader
from samebit.frontend.streams import Mailbox, Stream
from samebit.frontend.tokenizer import Codec, load_tokenizer
from samebit.frontend.weight_history import WeightHistory
from samebit.frontend.weight_staging import Weights
from samebit.workers.protocol import CheckpointError


class Engine:
    _ID_PREFIX = ""

    def __init__(self, model: str | os.PathLike[str], **args: Any) -> None:
        """Load a model from the hub or a folder. `args` are the fields of `EngineArgs`."""
        self.args = EngineArgs(os.fspath(model), **args)
        multiprocess = multiprocessing_is_on()
        folder, commit = model_files.find_folder(
            self.args.model,
            revision=self.args.revision,
            cache=self.args.download_dir,
            weights=self.args.load_format != "dummy",
            code=self.args.trust_remote_code,
        )
        config = self.args.core_config(str(folder), commit, multiprocess=multiprocess)
        self._weights = WeightHistory(keeps_updates=multiprocess)
        with ExitStack() as on_failure:
            connection = _connect(config, multiprocess, self._weights)
            on_failure.callback(connection.close)
            ready = self._load(folder, connection)
            reconnect = partial(_connect, _with_same_pool(config, ready), True, self._weights)
            grammars = self._preparer.grammars
            digest = None if self.codec is None else self.codec.digest
            self._dispatcher = Dispatcher(
                connection,
                ready,
                reconnect=reconnect if multiprocess else None,
                weights=self._weights,
                fingerprint_of=partial(_fingerprint, digest, self.eos_token_ids),
                vocabulary=None if grammars is None else grammars.vocabulary,
                max_waiting=self.args.limits.max_waiting_requests,
            )
            on_failure.pop_all()
        self._capacity = ready.max_num_seqs + self.args.limits.max_waiting_requests
        self._num_submitted = 0
        self._submit_lock = threading.Lock()
        # A collection can run on any thread, the core's too, so it must not wait for the end.
        weakref.finalize(self, self._dispatcher.close, wait=False)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**{field.name: getattr(engine_args, field.name) for field in fields(EngineArgs)})

    @property
    def fingerprint(self) -> str:
        """A short hash of all that a result depends on, besides its request."""
        return self._dispatcher.fingerprint

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer of transformers, or None with `skip_tokenizer_init`."""
        return None if self.codec is None else self.codec.lend()

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of a request that brings none: the model's generation_config.json."""
        return SamplingParams(**self.sampling_defaults)

    def shutdown(self) -> None:
        """End every process and thread. Open requests raise EngineDeadError."""
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _load(self, folder: Path, connection: Connection) -> Ready:
        """Read the frontend's files while the core reads the weights."""
        try:
            self.codec = None if self.args.skip_tokenizer_init else self._load_codec(folder)
        except CheckpointError:
            _wait_until_ready(connection)  # a fault in the model itself says more
            raise
        self.sampling_defaults = model_files.read_sampling_defaults(
            folder, self.args.generation_config
        )
        tokenizer_eos = self.codec.eos_token_id if self.codec else None
        eos_ids = {*model_files.read_eos_token_ids(folder), tokenizer_eos}
        ready = _wait_until_ready(connection)
        self.model_info = model = ready.model
        self.eos_token_ids = tuple(
            sorted(i for i in eos_ids if i is not None and 0 <= i < model.vocab_size)
        )
        reader = PromptReader(self.codec, model, self.args.limits)
        self._preparer = Preparer(
            self.args, ready, reader, self.codec, self.eos_token_ids, self._ID_PREFIX
        )
        for task in (self.args.runner, self.args.task):
            # Every model can pool in some way, and `score` has a way for each.
            if task not in (None, "auto", "pooling", "score"):
                self._preparer.require("embed" if task == "embedding" else str(task))
        return ready

    def _load_codec(self, folder: Path) -> Codec:
        trusts = self.args.trust_remote_code
        if self.args.tokenizer not in (None, self.args.model):
            name = str(self.args.tokenizer)
            folder, _ = model_files.find_folder(name, cache=self.args.download_dir, code=trusts)
        return Codec(load_tokenizer(folder, trust_remote_code=trusts))

    def _living(self) -> Dispatcher:
        if self._dispatcher.is_in_fork:
            raise EngineDeadError(
                "this engine belongs to the process that this one was forked from; build a new one"
            )
        if self._dispatcher.death is not None:
            raise EngineDeadError(self._dispatcher.death)
        return self._dispatcher

    def _submit(self, jobs: list[Job], *, wait: bool) -> Stream:
        """With `wait`, sequences beyond the waiting limit are fed in as room appears."""
        dispatcher = self._living()
        count = sum(job.num_choices for job in jobs)
        with self._submit_lock:
            if any(job.is_submitted for job in jobs):
                raise ValueError("a job can be submitted only once; prepare it again")
            if not wait:
                self._check_room(count)
            self._num_submitted += count
            for job in jobs:
                job.is_submitted, job.fingerprint = True, dispatcher.fingerprint
        mailbox = Mailbox(jobs)
        stream = Stream(mailbox, self._cancel)  # which also keeps this engine alive
        dispatcher.submit(mailbox)
        return stream

    def _check_room(self, count: int) -> None:
        num_open = self._num_submitted - self._living().ledger.num_closed
        limit = f"max_num_seqs and max_waiting_requests allow {self._capacity:,}"
        if count > self._capacity:
            raise RequestError(
                f"the request has {count:,} sequences (prompts times n), and {limit}", "n"
            )
        if num_open + count > self._capacity:
            raise QueueFullError(f"{num_open:,} sequences are open, and {limit}; try again later")

    def _cancel(self, mailbox: Mailbox) -> None:
        if not self._dispatcher.is_in_fork:
            self._dispatcher.cancel(mailbox)

    def _start_weight_update(self, weights: Weights) -> Future[None]:
        """Copies the weights first, which takes a while."""
        dispatcher = self._living()
        return dispatcher.update_weights(self._weights.stage(weights))


def _connect(config: CoreConfig, multiprocess: bool, weights: WeightHistory) -> Connection:
    config = replace(config, worker=replace(config.worker, weight_updates=weights.folders))
    return Connection(config, multiprocess=multiprocess, leftovers=[weights.scratch])


def _with_same_pool(config: CoreConfig, ready: Ready) -> CoreConfig:
    """Open requests were admitted against this pool, so a restart must not size another."""
    if ready.model.is_encoder:
        return config
    num_blocks = ready.kv_capacity // config.worker.block_size
    return replace(config, worker=replace(config.worker, num_blocks=num_blocks))


def _wait_until_ready(connection: Connection) -> Ready:
    try:
        message = connection.receive()
    except CoreLost as loss:
        message = Failed(str(loss))
    if isinstance(message, Failed):
        if message.bad_input:
            raise CheckpointError(message.cause) from None
        raise EngineDeadError(f"the engine failed to start: {message.cause}") from None
    assert isinstance(message, Ready)
    return message


def _fingerprint(tokenizer_digest: str | None, eos_ids: tuple[int, ...], model_digest: str) -> str:
    return sha256(repr((model_digest, tokenizer_digest, eos_ids)).encode()).hexdigest()[:16]
