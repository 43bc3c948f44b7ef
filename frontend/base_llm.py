"""What `LLM` and `AsyncLLM` share: starting the core, handing it requests, and ending it."""

import logging
import os
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import fields
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, get_args

from samebit.engine_core.protocol import Ready
from samebit.frontend.api import validation, vllm_options
from samebit.frontend.api.engine_args import EngineArgs, multiprocessing_is_on
from samebit.frontend.api.errors import EngineDeadError, QueueFullError, RequestError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.api.setup import describe
from samebit.frontend.core_client.client import CoreClient
from samebit.frontend.core_client.open_requests import Pause, PauseMode
from samebit.frontend.core_client.pausing import WakeTag
from samebit.frontend.core_client.startup import Startup
from samebit.frontend.inputs.processor import Processor
from samebit.frontend.model import hub
from samebit.frontend.model.adapters import fingerprint_with
from samebit.frontend.model.draft import check_vocabulary, find_draft
from samebit.frontend.model.files import ModelFiles
from samebit.frontend.model.model_config import ModelConfig
from samebit.frontend.model.precheck import precheck
from samebit.frontend.model.tower import ModelTower
from samebit.frontend.results.request_state import RequestState
from samebit.frontend.results.stream import OutputCollector, Stream
from samebit.workers.protocol import CheckpointError

logger = logging.getLogger("samebit")


class BaseLLM:
    _ID_PREFIX = ""

    def __init__(self, model: str | os.PathLike[str], **args: Any) -> None:
        """Load a model from the hub or a folder. `args` are the fields of `EngineArgs`."""
        self.args = EngineArgs(os.fspath(model), **args)
        multiprocess = multiprocessing_is_on()
        folder = hub.find_folder(
            self.args.model,
            revision=self.args.revision,
            weights=self.args.load_format != "dummy",
            tower=not self.args.language_model_only and self.args.max_images > 0,
            draft_layer=self.args.uses_draft_layer and self.args.draft_model is None,
            code=self.args.trust_remote_code,
            takes_adapters=self.args.enable_lora,
            check=partial(precheck, self.args),
            **self.args.hub_access,
        )
        draft = find_draft(self.args)
        config = self.args.core_config(
            str(folder.path),
            folder.commit,
            repository=hub.repository_of(self.args.model),
            multiprocess=multiprocess,
            draft_folder=str(draft.path) if draft else None,
        )
        with ExitStack() as on_failure:
            startup = Startup(config, multiprocess, on_failure)
            ready = self._load(folder, draft, startup)
            grammars = self._processor.grammars
            self._client = CoreClient(
                startup,
                self.args.limits.max_waiting_requests,
                logs_requests=self.args.enable_log_requests or not self.args.disable_log_requests,
                fingerprint_of=self._processor.fingerprint_of,
                vocabulary=None if grammars is None else grammars.vocabulary,
                adapters=self._processor.adapters.in_memory,
            )
            on_failure.pop_all()
        num_slots = ready.max_num_seqs * config.num_replicas
        self._capacity = num_slots + self.args.limits.max_waiting_requests
        self._num_submitted = 0
        self._submit_lock = threading.Lock()
        # A collection can run on any thread, the core's too, so it must not wait for the end.
        weakref.finalize(self, self._client.close, wait=False)

    @classmethod
    @vllm_options.accepting(vllm_options.CALL)
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**{field.name: getattr(engine_args, field.name) for field in fields(EngineArgs)})

    @property
    def fingerprint(self) -> str:
        """A short hash of all that a result depends on, besides its request."""
        return self._client.fingerprint

    def fingerprint_with(self, lora_request: LoRARequest | None, *, images: bool = False) -> str:
        """Returns the fingerprint of results under that adapter, or of those that have images."""
        adapter = None if lora_request is None else self._processor.adapters.get(lora_request)
        of_text = fingerprint_with(self.fingerprint, adapter)
        return self._processor.with_tower(of_text) if images else of_text

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer of transformers, or None with `skip_tokenizer_init`."""
        return None if self.codec is None else self.codec.lend()

    @property
    def vllm_config(self) -> SimpleNamespace:
        return SimpleNamespace(model_config=self.model_config)

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the defaults of a request, from the model's generation_config.json."""
        return SamplingParams(**self.default_sampling_fields())

    def default_sampling_fields(self) -> dict[str, Any]:
        """Returns `sampling_defaults`, or refuses if the model asks for more than they can say."""
        if refusal := self._processor.files.refusals["sampling_defaults"]:
            raise RequestError(refusal)
        return self.sampling_defaults

    def shutdown(self) -> None:
        """End every process and thread. Open requests raise EngineDeadError."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

        def __getattr__(self, name):
            raise vllm_options.no_attribute(self, name)

    def _load(self, folder: hub.Folder, draft: hub.Folder | None, startup: Startup) -> Ready:
        """Read the frontend's files while the core reads the weights."""
        logger.info("reading the weights and the tokenizer from %s", folder.path)
        try:
            files = ModelFiles.read(self.args, folder)
            if draft and files.codec:
                check_vocabulary(self.args, draft, files.codec)
        except CheckpointError:
            startup.wait()  # a fault in the model itself says more
            raise
        ready, updates = startup.wait(), startup.updates
        self.model_info, self.sampling_defaults = ready.model, files.sampling_defaults
        self.model_config = ModelConfig(self.args, ready.model, folder.path, self.sampling_defaults)
        self.setup = describe(self.args, folder.commit, startup.config.worker.block_size, ready)
        tower = ModelTower(startup.config.worker, ready.model, lambda: updates.folders)
        self._processor = Processor(self.args, ready, files, self.setup, tower, self._ID_PREFIX)
        self.codec, self.eos_token_ids = files.codec, self._processor.eos_token_ids
        self.image_reader = self._processor.images
        self._processor.adapters.weight_updates = lambda: updates.folders
        for task in (self.args.runner, self.args.task):
            # Every model can pool in some way, and `score` has a way for each.
            if task not in (None, "auto", "pooling", "score"):
                self._processor.require("embed" if task == "embedding" else str(task))
        return ready

    def _living(self) -> CoreClient:
        if self._client.is_in_fork:
            raise EngineDeadError(
                "this engine belongs to the process that this one was forked from; build a new one"
            )
        if self._client.death is not None:
            raise EngineDeadError(self._client.death)
        return self._client

    def _submit(self, states: list[RequestState], *, wait: bool) -> Stream:
        """Starts the requests. With `wait`, those over the waiting limit wait for room."""
        client = self._living()
        if (pause := client.pausing.pause) and not pause.queues_requests:
            raise client.pausing.refusal()
        count = sum(state.num_choices for state in states)
        with self._submit_lock:
            if any(state.is_submitted for state in states):
                raise ValueError("a job can be submitted only once; prepare it again")
            if not wait:
                self._check_room(count)
            self._num_submitted += count
            for state in states:
                state.mark_submitted(client.fingerprint)
        collector = OutputCollector(states)
        stream = Stream(collector, self._cancel)  # which also keeps this engine alive
        client.submit(collector)
        return stream

    def _check_room(self, count: int) -> None:
        num_open = self._num_submitted - self._living().open_requests.num_closed
        limit = f"max_num_seqs and max_waiting_requests allow {self._capacity:,}"
        if count > self._capacity:
            raise RequestError(
                f"the request has {count:,} sequences (prompts times n), and {limit}", "n"
            )
        if num_open + count > self._capacity:
            raise QueueFullError(f"{num_open:,} sequences are open, and {limit}; try again later")

    def _cancel(self, collector: OutputCollector) -> None:
        if not self._client.is_in_fork:
            self._client.cancel(collector)

    def _pausing(self, mode: PauseMode, clear_cache: bool) -> AbstractContextManager[Future[None]]:
        validation.one_of("mode", mode, get_args(PauseMode))
        pause = Pause(mode, mode == "keep", validation.flag("clear_cache", clear_cache))
        return self._living().pause(pause)

    def _falling_asleep(
        self, level: int, mode: PauseMode, tags: Iterable[WakeTag] | None
    ) -> AbstractContextManager[Future[None]]:
        validation.one_of("mode", mode, get_args(PauseMode))
        sleeps = validation.integer("level", level, 0, 2) > 0
        asleep = _checked_tags(tags) - {"scheduling"} if sleeps else frozenset()
        pause = Pause(mode, mode == "keep" or not sleeps, clears_cache=sleeps, asleep=asleep)
        return self._living().pause(pause)

    def _start_waking(self, tags: Iterable[WakeTag] | None) -> Future[bool]:
        self._living().updates.end_failed_parts()
        return self._living().wake(_checked_tags(tags))


def _checked_tags(tags: Iterable[WakeTag] | None) -> frozenset[str]:
    known = get_args(WakeTag)
    given = known if tags is None else validation.items("tags", tags, "a list or None")
    return frozenset(validation.one_of("tags", tag, known) for tag in given)
