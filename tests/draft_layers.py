"""Tiny checkpoints with a draft layer, and transformers' own layer as the oracle of its logits."""

import re
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from transformers.modeling_layers import MtpLayer

from samebit.workers.draft import DraftRunner
from tests.checkpoints import model_of, with_tensors

# From transformers' names to the published ones, as vLLM and llama.cpp's converter read them.
_QWEN = {
    "mtp_block": "mtp.layers.0",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
}
_DEEPSEEK = {
    "mtp_block": "model.layers.{}",
    "post_norm": "model.layers.{}.shared_head.norm",
    **{name: f"model.layers.{{}}.{name}" for name in ("enorm", "hnorm", "eh_proj")},
}


class Guess(NamedTuple):
    tokens: tuple  # all before it, of which the last `nth` are drafts too
    nth: int
    logits: np.ndarray


class Oracle:
    """A model, and a random draft layer for it. It has no cache, and computes each guess anew."""

    def __init__(self, folder, head="ForCausalLM", seed=1):
        self.folder, self.model = folder, model_of(folder, head)
        self.decoder = decoder = self.model.get_decoder()
        config = deepcopy(decoder.config)
        config.layer_types, config.mlp_layer_types = ["full_attention"], ["sparse"]
        config.first_k_dense_replace = 0
        self.layer = MtpLayer(config, type(decoder.layers[0]), type(decoder.norm), 0).eval()
        generator = torch.Generator().manual_seed(seed)
        for name, values in self.layer.requires_grad_(False).state_dict().items():
            values.normal_(float(name.endswith("norm.weight")), 0.15, generator=generator)
        self._states = cache(lambda ids: decoder(torch.tensor([ids])).last_hidden_state)

    def tensors(self):
        """Returns the layer's tensors as checkpoints publish them."""
        config, tensors = self.decoder.config, {}
        is_qwen, count = config.model_type.startswith("qwen"), config.num_hidden_layers
        for name, values in self.layer.state_dict().items():
            module, rest = name.split(".", 1)
            name = f"{(_QWEN if is_qwen else _DEEPSEEK)[module].format(count)}.{rest}"
            if match := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
                kinds = match[2].split("_")
                for i, expert in enumerate(values):
                    for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                        tensors[f"{match[1]}.{i}.{kind}_proj.weight"] = part
            else:
                tensors[name] = values
        if not is_qwen:  # these repeat the model's
            tensors[f"model.layers.{count}.embed_tokens.weight"] = self.decoder.embed_tokens.weight
            tensors[f"model.layers.{count}.shared_head.head.weight"] = self.model.lm_head.weight
        return {name: values.clone() for name, values in tensors.items()}

    def save(self, copy, **settings):
        """Returns a copy of the checkpoint that has the layer."""
        return str(with_tensors(self.folder, copy, lambda t: t.update(self.tensors()), **settings))

    def logits(self, tokens, nth):
        """As in transformers' `MTPCandidateGenerator`, state i meets token i + 1, at i + 1.

        The states are those after the final norm. As in vLLM and llama.cpp, each further draft
        runs the same layer again, on its own normed output.
        """
        states = self._states(tokens[: len(tokens) - nth - 1])
        for _ in range(nth + 1):
            count = states.shape[1]
            embedded = self.decoder.embed_tokens(torch.tensor([tokens[1 : count + 1]]))
            positions = torch.arange(1, count + 1)[None]
            is_mrope = self.decoder.config.model_type.startswith("qwen3_5")
            places = positions.expand(3, 1, -1) if is_mrope else positions
            angles = self.decoder.rotary_emb(embedded, places)
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            output = self.layer(embedded, states, angles, mask, positions, None)
            states = torch.cat([states, output[:, -1:]], dim=1)
        return self.model.lm_head(states[0, -1]).numpy()

    def assert_agrees(self, guesses, tolerance=1e-3):
        assert guesses
        for tokens, nth, logits in guesses:
            np.testing.assert_allclose(logits, self.logits(tokens, nth), atol=tolerance)


@contextmanager
def watching_guesses():
    """Yields a list, which gets each guess of the engines in this process."""
    guesses, draw = [], DraftRunner._draw

    def watched(self, slots, positions, nth):
        draw(self, slots, positions, nth)
        tokens, logits = (self._backend.download(x)() for x in (self._tokens, self._logits.values))
        for slot, position, row in zip(slots, positions, logits, strict=False):
            guesses.append(Guess(tuple(tokens[slot, :position].tolist()), nth, row.copy()))

    with mock.patch.object(DraftRunner, "_draw", watched):
        yield guesses
