"""Drives a Worker by hand, so that a test decides exactly what each step holds."""

from collections import defaultdict

import numpy as np

from samebit.frontend.model.hub import find_folder
from samebit.workers.protocol import Admit, Outputs, Pooling, Sampling, Step, WorkerConfig
from samebit.workers.worker import Worker

EVERYTHING = Outputs(
    logprobs=2,
    prompt_logprobs=2,
    logits=True,
    hidden_states=True,
    prompt_logits=True,
    prompt_hidden_states=True,
)


def token_ids(length, seed=0, vocab_size=384):
    return np.random.default_rng(seed).integers(3, vocab_size, length).tolist()


def request(prompt, outputs=None, pooling=None, **sampling):
    return Admit(
        slot=0,
        token_ids=list(prompt),
        num_prompt_tokens=len(prompt),
        sampling=Sampling(**sampling),
        outputs=outputs or Outputs(),
        pooling=pooling,
    )


def as_numpy(array):
    return np.frombuffer(array.data, np.float32).reshape(array.shape)


def hub_folder(name):
    return str(find_folder(name, weights=True)[0])


def outputs(folder, prompt, **options):
    """Every token's logits or final state, or a classifier's logits."""
    with Driver(folder, max_num_seqs=1, **options) as driver:
        tasks = driver.info.model.tasks
        if "generate" in tasks:
            (answer,) = driver.run([request(prompt, Outputs(prompt_logits=True))], chunk=500)
            return answer.array("prompt_logits")
        return driver.pool([prompt], tasks[-1], use_activation=False)[0]


class Answer:
    """All that came back for one request. Two are equal if every bit is."""

    def __init__(self):
        self.tokens, self.error = [], None
        self.fields = defaultdict(list)

    def add(self, result, entry):
        self.tokens += result.token_ids[entry]
        self.error = self.error or result.errors.get(entry)
        if extras := result.extras.get(entry):
            for name in extras.__struct_fields__:
                if value := getattr(extras, name):
                    self.fields[name].append(value)

    def array(self, name):
        return np.concatenate([as_numpy(part) for part in self.fields[name]])

    def scores(self, name="logprobs"):
        return [score for part in self.fields[name] for score in part]

    def _bits(self):
        bits = {"tokens": self.tokens, "error": self.error}
        for name, parts in self.fields.items():
            if name.endswith("logprobs"):
                bits[name] = repr(self.scores(name))
            elif name == "num_prompt_rows":
                bits[name] = sum(parts)
            elif parts:
                bits[name] = b"".join(part.data for part in parts)
        return bits

    def __eq__(self, other):
        return self._bits() == other._bits()

    def __repr__(self):
        return f"Answer({self.tokens}, {self.error}, {list(self.fields)})"


class Driver:
    def __init__(self, folder, communicator=None, **config):
        defaults = dict(device="cpu", num_threads=1, max_num_seqs=8, num_blocks=256)
        config = WorkerConfig(model=str(folder), **(defaults | config))
        self.worker = Worker(config, communicator=communicator)
        self.info = self.worker.info

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.worker.close()

    def step(self, entries, admits=(), **more):
        """Entries are (slot, start, count, number of samples). Each slot has blocks of its own."""
        slots, starts, counts, num_samples = map(list, zip(*entries, strict=True))
        shares = [pool.num_blocks // self.info.max_num_seqs for pool in self.info.kv_pools]
        writes = [
            (pool, admit.slot, i, admit.slot * share + i)
            for pool, share in enumerate(shares)
            for admit in admits
            for i in range(self._span(share))
        ]
        if self.info.num_states:  # and one state
            ends = [(e, start + count, slot) for e, (slot, start, count, _) in enumerate(entries)]
            more = dict(state_reads=slots, state_writes=ends) | more
        return Step(
            step_id=0,
            admits=list(admits),
            block_writes=writes,
            slots=slots,
            starts=starts,
            counts=counts,
            num_samples=num_samples,
            **more,
        )

    def run_step(self, entries, admits=(), **more):
        self.worker.submit(self.step(entries, admits, **more))
        return self.worker.collect()

    def run(self, requests, num_tokens=0, chunk=None, depth=1):
        """Run the requests side by side, with `depth` steps in flight, to `num_tokens` outputs."""
        answers = [Answer() for _ in requests]
        steps = list(self._steps(requests, num_tokens, chunk))
        for index in range(len(steps) + depth - 1):
            if index < len(steps):
                self.worker.submit(steps[index])
            if index >= depth - 1:
                result = self.worker.collect()
                for entry, slot in enumerate(steps[index - depth + 1].slots):
                    answers[slot].add(result, entry)
        return answers

    def pool(self, prompts, task, chunk=None, **options):
        answers = self.run(
            [request(p, pooling=Pooling(task=task, **options)) for p in prompts], 0, chunk
        )
        return [answer.array("pooled") for answer in answers]

    def _steps(self, requests, num_tokens, chunk):
        for slot, admit in enumerate(requests):
            admit.slot = slot
        admits, done = requests, [0] * len(requests)
        while True:
            entries = []
            for slot, admit in enumerate(requests):
                known, wanted = len(admit.token_ids), 0 if admit.pooling else num_tokens
                if done[slot] < known + max(wanted - 1, 0):
                    count = max(1, min(known - done[slot], chunk or known))
                    samples = wanted > 0 and done[slot] + count >= known
                    entries.append((slot, done[slot], count, int(samples)))
                    done[slot] += count
            if not entries:
                return
            yield self.step(entries, admits)
            admits = ()

    def _span(self, share):
        return min(share, -(-self.info.model.max_model_len // self.info.block_size))
