"""Ranks as actors in a placement group, on a Ray cluster that the user runs."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from samebit.executor.activity import Activity
from samebit.executor.children import SINGLE_THREADED_LIBRARIES
from samebit.executor.group import RankGroup
from samebit.executor.interface import ArgumentError, RankError, ReplicaPlace
from samebit.executor.messages import Answer, Command, RankFailed, Start
from samebit.executor.ray_actor import RankActor, file_version, hash_files, list_files
from samebit.executor.ray_watch import Actor, ActorWatch, Call, result_of
from samebit.workers.communicators import LOOPBACK
from samebit.workers.loading.gguf.beside import find_mmproj, find_mtp
from samebit.workers.loading.gguf.header import part_paths
from samebit.workers.protocol import Placement, WorkerConfig

_RESERVE_SECONDS = 15.0  # long enough for the ranks of an engine that just crashed to make room
_CHUNK_BYTES = 32 << 20
# What a worker may read. A sentence-transformers pipeline has numbered subfolders.
_MODEL_FILE = re.compile(r"(\d+_[^/]*/)?[^/]*\.(json|safetensors)")


class RayRanks(RankGroup):
    def __init__(self, config: WorkerConfig, place: ReplicaPlace, stall_timeout: float) -> None:
        super().__init__(config, place)
        self._stall_timeout = stall_timeout
        self._resources = ExitStack()
        self._actors: list[Actor] = []
        self._addresses: list[str] = []
        self._nodes: list[str] = []  # by rank
        self._unanswered: dict[Call, int] = {}  # in the order of their making, with their ranks
        self._decoder = msgspec.msgpack.Decoder(Answer | None)

    def start(self) -> None:
        self._join_cluster()
        bundle = self._choose_bundle()
        self._start_actors(self._reserve(bundle), bundle)
        self._share_store()
        config = self._config
        if config.device == "auto":
            config = replace(config, device="cuda" if "GPU" in bundle else "cpu")
        # Replicas are taken to spread evenly over the nodes. Each actor fills in its own GPU.
        sharing = -(-self._place.total // sum(node["Alive"] for node in ray.nodes()))
        placements = [Placement(self._nodes.count(node) * sharing) for node in self._nodes]
        models = self._find_models()
        with ExitStack() as stack:
            updates = [stack.enter_context(self._shipped(f)) for f in config.weight_updates]
            configs = [
                replace(config, model=model, weight_updates=tuple(u[rank] for u in updates))
                for rank, model in enumerate(models)
            ]
            self._start_workers(Start(configs, placements))

    def update_weights(self, folder: str) -> dict[str, str]:
        with self._shipped(folder) as folders:
            return self._load_weights(folders)

    def rank_activity(self) -> list[Activity]:
        assert isinstance(self.watch, ActorWatch)
        return list(self.watch.activity)

    def close(self) -> None:
        self._resources.close()

    def _broadcast(self, command: Command) -> None:
        data = msgspec.msgpack.encode(command)
        for rank, actor in enumerate(self._actors):
            self._unanswered[actor.handle.remote(data)] = rank

    def _receive(self) -> Answer:
        while True:
            call = self._wait_for_any(list(self._unanswered))
            answer: Answer | None = self._decoder.decode(
                result_of(self._unanswered.pop(call), call)
            )
            if isinstance(answer, RankFailed) and not answer.bad_input:
                # A collective fails when a peer dies, and that death is the cause to report.
                pings = {actor.ping.remote(): rank for rank, actor in enumerate(self._actors)}
                for ping in ray.wait(list(pings), num_returns=len(pings), timeout=2)[0]:
                    result_of(pings[ping], ping)
            if answer is not None:
                return answer

    def _wait_for_any(self, calls: list[Call]) -> Call:
        assert self.watch is not None
        while not (done := ray.wait(calls, timeout=self.watch.interval)[0]):
            self.watch.check(())
        return done[0]

    def _wait_for_all(self, calls: dict[int, Call]) -> dict[int, Any]:
        return {rank: result_of(rank, self._wait_for_any([call])) for rank, call in calls.items()}

    # Start-up

    def _join_cluster(self) -> None:
        try:
            ray.init(address="auto", logging_level=logging.WARNING, log_to_driver=False)
        except ConnectionError as error:
            raise ArgumentError(
                "distributed_executor_backend='ray' needs a running cluster; start one with "
                f"`ray start --head`, or set RAY_ADDRESS ({error})"
            ) from None
        self._resources.callback(ray.shutdown)

    def _choose_bundle(self) -> dict[str, int]:
        """Returns the resources that each rank reserves."""
        device, totals = self._config.device, ray.cluster_resources()
        on_gpus = device == "cuda" or (device == "auto" and totals.get("GPU", 0) > 0)
        kind, each = ("GPU", 1) if on_gpus else ("CPU", self._config.num_threads or 1)
        # Only replicas up to this one count, so that the first can return on a smaller cluster.
        if totals.get(kind, 0) < each * self._size * (self._place.number + 1):
            raise ArgumentError(
                f"tensor_parallel_size={self._size} and data_parallel_size={self._place.total} "
                f"need {each * self._size * self._place.total} {kind}s but the Ray cluster has "
                f"{totals.get(kind, 0):g}; lower them or add nodes"
            )
        return {kind: each}

    def _reserve(self, bundle: dict[str, int]) -> Any:
        group = ray.util.placement_group([bundle] * self._size, strategy="PACK")
        self._resources.callback(ray.util.remove_placement_group, group)
        if not group.wait(_RESERVE_SECONDS):
            free = {kind: ray.available_resources().get(kind, 0) for kind in bundle}
            raise RankError(
                f"the Ray cluster found no room for {self._size} ranks of {bundle} each within "
                f"{_RESERVE_SECONDS:g} seconds; it has {free} free"
            )
        return group

    def _start_actors(self, group: Any, bundle: dict[str, int]) -> None:
        node_ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
        self._nodes = [node_ids[rank] for rank in range(self._size)]
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        variables = dict(SINGLE_THREADED_LIBRARIES)
        if len(set(self._nodes)) == 1:
            addresses[self._nodes[0]] = LOOPBACK
            variables["NCCL_SOCKET_IFNAME"] = "lo"
        self._addresses = [addresses[node] for node in self._nodes]
        actor_class = ray.remote(concurrency_groups={"health": 1})(RankActor)
        for rank, address in enumerate(self._addresses):
            actor = actor_class.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
                runtime_env={"env_vars": variables},
            ).remote(rank, self._size, address)
            self._actors.append(actor)
            self._resources.callback(ray.kill, actor)
        self.watch = ActorWatch(self._actors, self._nodes, self._stall_timeout)

    def _share_store(self) -> None:
        if self._size == 1:
            return
        port = self._wait_for_all({0: self._actors[0].host_store.remote()})[0]
        others = list(enumerate(self._actors))[1:]
        self._wait_for_all({r: a.join_store.remote(self._addresses[0], port) for r, a in others})

    # Files. The first rank on each node handles that node's.

    def _ask_nodes(self, method: str, *arguments: object) -> list[Any]:
        """Calls one actor on each node, and returns for each rank its node's answer."""
        firsts = [self._nodes.index(node) for node in self._nodes]
        calls = {r: getattr(self._actors[r], method).remote(*arguments) for r in set(firsts)}
        answers = self._wait_for_all(calls)
        return [answers[first] for first in firsts]

    def _find_models(self) -> list[str]:
        config = self._config
        root = model = Path(config.model)
        if model.is_dir():
            files = [name for name in list_files(config.model) if _MODEL_FILE.fullmatch(name)]
        else:  # a GGUF file, which may lie in a subfolder of the hub's snapshot
            mmproj = None if config.language_model_only else find_mmproj(model)
            mtp = find_mtp(model) if config.draft_layer_tokens and not config.draft_model else None
            paths = [part for path in (model, mmproj, mtp) if path for part in part_paths(path)]
            folder = Path(os.path.commonpath([path.parent for path in paths]))
            root = next((p for p in model.parents if p.name == config.revision), folder)
            files = [str(path.relative_to(root)) for path in paths]
        folders = self._ask_nodes("find_model", str(root), files, config.hub_name, config.revision)
        if None in folders:
            raise ArgumentError(
                f"the Ray node at {self._addresses[folders.index(None)]} lacks the files of "
                f"{config.model}; put them at that path on every node, or use a hub name"
            )
        if config.hub_name is None:  # or else the commit fixes the bytes
            self._require_equal_files(str(root), files)
        return [str(folder / model.relative_to(root)) for folder in map(Path, folders)]

    def _require_equal_files(self, folder: str, files: list[str]) -> None:
        """Refuses a node whose files differ, as its rank would compute with another model."""
        versions = {name: file_version(Path(folder, name)) for name in files}
        copied = sorted(set().union(*self._ask_nodes("find_unshared", folder, versions)))
        ours, by_rank = hash_files(folder, copied), self._ask_nodes("hash_files", folder, copied)
        for address, theirs in zip(self._addresses, by_rank, strict=True):
            if names := [name for name, a, b in zip(copied, ours, theirs, strict=True) if a != b]:
                raise ArgumentError(
                    f"{Path(folder, names[0])} on the Ray node at {address} differs from this "
                    "machine's; copy the model there again"
                )

    @contextmanager
    def _shipped(self, folder: str) -> Iterator[list[str]]:
        """Yields each rank's path to the folder, which is copied to nodes that lack it."""
        files = list_files(folder)
        paths: list[str] = self._ask_nodes("place_folder", folder, files)
        nodes = (self._nodes.index(node) for node in self._nodes)
        copies = {rank: paths[rank] for rank in nodes if paths[rank] != folder}
        try:
            for name in files if copies else ():
                self._copy_file(folder, name, copies)
            yield paths
        finally:
            if calls := [self._actors[r].remove_folder.remote(p) for r, p in copies.items()]:
                ray.wait(calls, num_returns=len(calls), timeout=5)  # a rank may be lost by now

    def _copy_file(self, folder: str, name: str, copies: dict[int, str]) -> None:
        with open(os.path.join(folder, name), "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                data = ray.put(chunk)
                calls = {
                    rank: self._actors[rank].append_to_file.remote(os.path.join(path, name), data)
                    for rank, path in copies.items()
                }
                self._wait_for_all(calls)
