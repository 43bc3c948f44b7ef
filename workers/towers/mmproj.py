"""Turns llama.cpp's `mmproj` file back into a wrapper's config, its processor's, and its tensors.

A setting that the file lacks gets the value that llama.cpp assumes.
"""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from msgspec import Struct

from samebit.workers.loading.checkpoint import Checkpoint
from samebit.workers.loading.gguf.beside import find_mmproj
from samebit.workers.loading.gguf.header import read_header
from samebit.workers.loading.gguf.model import less_one
from samebit.workers.loading.tensors import dequantized, picked_rows, regrouped
from samebit.workers.models.config import Config, Count, Size
from samebit.workers.protocol import CheckpointError

_NAME = re.compile(r"(?:v\.blk\.(\d+)\.)?(.*?)(\.(?:weight|bias|(?:in|out)put_m(?:in|ax)))?", re.S)


class _Keys(Struct, kw_only=True):
    projector_type: str = ""
    use_silu: bool = False
    vision_projector_type: str = ""
    vision_projection_dim: Size
    vision_embedding_length: Size
    vision_block_count: Count
    vision_attention_head_count: Count
    vision_attention_layer_norm_epsilon: float
    vision_image_size: Size
    vision_patch_size: Size
    vision_image_mean: list[float]
    vision_image_std: list[float]
    vision_preproc_image_size: Size | None = None
    vision_projector_scale_factor: Size | None = None
    vision_spatial_merge_size: Size = 2
    vision_n_wa_pattern: Size = 8
    vision_is_deepstack_layers: list[bool] = []


class _File:
    def __init__(self, path: Path, text: Checkpoint) -> None:
        header = read_header(path)
        self.path, self.text, self.keys = path, text, header.section("clip.", _Keys)
        self.tensors = {name: dequantized(tensor) for name, tensor in header.tensors.items()}
        self.processor: Config = dict(
            image_mean=self.keys.vision_image_mean, image_std=self.keys.vision_image_std
        )
        self.layers = range(min(self.keys.vision_block_count, len(self.tensors)))

    def shape(self, name: str, dimensions: int = 2) -> tuple[int, ...]:
        if name not in self.tensors or len(self.tensors[name].shape) != dimensions:
            raise CheckpointError(f"{self.path} lacks {name} with {dimensions} dimensions")
        return self.tensors[name].shape

    def wrapper(self, model_type: str, placeholder: str, **vision: object) -> Config:
        tokens = self.text.metadata.get("tokenizer.ggml.tokens")
        if not isinstance(tokens, list) or placeholder not in tokens:
            raise CheckpointError(f"{self.path} is not its own: it has no token {placeholder}")
        return dict(
            model_type=model_type,
            text_config=dict(self.text.config),
            vision_config=(self._sizes() if self.layers else {}) | vision,
            **dict.fromkeys(("image_token_id", "image_token_index"), tokens.index(placeholder)),
        )

    def _sizes(self) -> Config:
        """Returns what all towers with layers have, in each spelling that one of them reads."""
        keys = self.keys
        if self.shape("v.blk.0.ffn_down.weight")[0] != keys.vision_embedding_length:
            swap = {"up": "down", "down": "up"}  # as early converters did
            self.tensors = {
                re.sub("(?<=ffn_)(up|down)", lambda match: swap[match[0]], name): tensor
                for name, tensor in self.tensors.items()
            }
        return dict(
            hidden_size=keys.vision_embedding_length,
            intermediate_size=self.shape("v.blk.0.ffn_up.weight")[0],
            patch_size=keys.vision_patch_size,
            image_size=keys.vision_image_size,
            layer_norm_eps=keys.vision_attention_layer_norm_epsilon,
            out_hidden_size=keys.vision_projection_dim,
            **dict.fromkeys(("num_hidden_layers", "depth"), len(self.layers)),
            **dict.fromkeys(("num_attention_heads", "num_heads"), keys.vision_attention_head_count),
        )

    def rename(self, layers: str, in_layer: Mapping[str, str], others: Mapping[str, str]) -> None:
        """Gives transformers' names. The others, such as those for audio, are then left out."""
        stored, self.tensors = self.tensors, {}
        for name, tensor in stored.items():
            match = _NAME.fullmatch(name)
            assert match is not None
            layer, module, kind = match[1], match[2], match[3] or ""
            if layer:  # an unknown one is kept, to be refused
                self.tensors[f"{layers}.{layer}.{in_layer.get(module, module)}{kind}"] = tensor
            elif module in others:
                self.tensors[others[module] + kind] = tensor

    def join(self, name: str, parts: list[str], *, as_frames: bool = False) -> None:
        """Makes one tensor of several alike: their rows in turn, or each as one frame."""
        each = [self.tensors.pop(part) for part in parts if part in self.tensors]
        if len(each) < len(parts) or len({tensor.shape for tensor in each}) > 1:
            raise CheckpointError(f"{self.path} lacks {', '.join(parts)} in one shape")
        first, (height, *others) = each[0], each[0].shape
        if as_frames:
            self.tensors[name] = first.view(
                lambda *rows: np.stack([tensor.read(*rows) for tensor in each], axis=2),
                shape=(*first.shape[:2], len(each), *first.shape[2:]),
            )
        else:
            self.tensors[name] = first.view(
                lambda a, b, dtype: np.concatenate([t.read(0, height, dtype) for t in each])[a:b],
                shape=(len(each) * height, *others),
                is_scattered=True,
            )


def _rename_siglip(file: _File, base: str, others: Mapping[str, str]) -> None:
    in_layer = dict(ln1="layer_norm1", ln2="layer_norm2", ffn_up="mlp.fc1", ffn_down="mlp.fc2")
    in_layer |= {f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")}
    own = {f"v.{x}_embd": f"{base}.embeddings.{x}_embedding" for x in ("patch", "position")}
    own["v.post_ln"] = f"{base}.post_layernorm"
    file.rename(f"{base}.encoder.layers", in_layer, {**own, **others})


def _idefics3(file: _File) -> Config:
    config, keys = file.wrapper("idefics3", "<image>"), file.keys
    edge = keys.vision_preproc_image_size or 4 * keys.vision_image_size
    file.processor["size"] = {"longest_edge": edge}
    file.processor["max_image_size"] = {"longest_edge": keys.vision_image_size}
    _rename_siglip(file, "vision_model", {"mm.model.fc": "connector.modality_projection.proj"})
    return config | {"scale_factor": keys.vision_projector_scale_factor or 2}


def _gemma3(file: _File) -> Config:
    config, keys, tensors = file.wrapper("gemma3", "<image_soft_token>"), file.keys, file.tensors
    file.processor["size"] = dict.fromkeys(("height", "width"), keys.vision_image_size)
    if norm := tensors.get("mm.soft_emb_norm.weight"):
        tensors["mm.soft_emb_norm.weight"] = less_one(norm)
    if matrix := tensors.get("mm.input_projection.weight"):
        tensors["mm.input_projection.weight"] = matrix.view(matrix.read, rows_are_outputs=False)
    own = {
        f"mm.{x}": f"multi_modal_projector.mm_{x}" for x in ("soft_emb_norm", "input_projection")
    }
    _rename_siglip(file, "vision_tower", own)
    token_side = keys.vision_patch_size * (keys.vision_projector_scale_factor or 4)
    return config | {"mm_tokens_per_image": (keys.vision_image_size // token_side) ** 2}


def _gemma4(file: _File) -> Config:
    (head_dim,) = file.shape("v.blk.0.attn_q_norm.weight", 1)
    config = file.wrapper(
        "gemma4",
        "<|image|>",
        head_dim=head_dim,
        num_key_value_heads=file.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        rms_norm_eps=file.keys.vision_attention_layer_norm_epsilon,
        pooling_kernel_size=file.keys.vision_projector_scale_factor or 3,
        position_embedding_size=file.shape("v.position_embd.weight", 3)[1],
        use_clipped_linears="v.blk.0.attn_q.input_max" in file.tensors,
        standardize="v.std_bias" in file.tensors,
    )
    if not config["text_config"].get("hidden_size_per_layer_input"):  # so not E2B or E4B
        config["text_config"]["use_bidirectional_attention"] = "vision"
    count, channels, *square = file.shape("v.patch_embd.weight", 4)
    kernels = file.tensors["v.patch_embd.weight"]
    file.tensors["v.patch_embd.weight"] = kernels.view(
        lambda *rows: kernels.read(*rows).transpose(0, 2, 3, 1), shape=(count, *square, channels)
    )
    in_layer = {f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "out")}
    in_layer |= {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}
    in_layer |= {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
    in_layer |= dict(ln1="input_layernorm", attn_post_norm="post_attention_layernorm")
    in_layer |= dict(ln2="pre_feedforward_layernorm", ffn_post_norm="post_feedforward_layernorm")
    others = {
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd": "vision_tower.patch_embedder.table",
        "mm.input_projection": "embed_vision.embedding_projection",
        **{f"v.std_{x}": f"vision_tower.std_{x}" for x in ("bias", "scale")},
    }
    file.rename("vision_tower.encoder.layers", in_layer, others)
    file.tensors = {
        re.sub(r"(layers\..*_proj)\.weight", r"\1.linear.weight", name): tensor
        for name, tensor in file.tensors.items()
    }
    return config


def _gemma4_unified(file: _File) -> Config:
    width, num_values = file.shape("v.patch_embd.weight")
    _, num_places, _ = file.shape("v.position_embd.weight", 3)
    config = file.wrapper(
        "gemma4_unified",
        "<|image|>",
        patch_size=math.isqrt(num_values // 3),
        pooling_kernel_size=1,
        mm_embed_dim=width,
        mm_posemb_size=num_places,
        rms_norm_eps=file.keys.vision_attention_layer_norm_epsilon,
    )
    config["text_config"]["use_bidirectional_attention"] = "vision"
    tensors = file.tensors
    table = tensors["v.position_embd.weight"]  # the entries for columns, then those for rows
    tensors["v.position_embd.weight"] = table.view(
        lambda a, b, dtype: table.read(0, 2, dtype).swapaxes(0, 1).reshape(2 * num_places, -1)[a:b],
        shape=(2 * num_places, table.shape[2]),
        is_scattered=True,
    )
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        if name in tensors:  # the file has a patch's values channel by channel
            tensors[name] = regrouped(tensors[name], 3)
    own = {"v.patch_embd": "patch_dense", "v.position_embd": "table", "v.patch_norm.3": "pos_norm"}
    own |= {f"v.patch_norm.{n}": f"patch_ln{n}" for n in (1, 2)}
    own["mm.input_projection"] = "embedding_projection"
    file.rename("layers", {}, {short: f"embed_vision.{name}" for short, name in own.items()})
    return config


def _pixtral(file: _File) -> Config:
    keys = file.keys
    config = file.wrapper("mistral3", "[IMG]", hidden_act="silu" if keys.use_silu else "gelu")
    config["spatial_merge_size"] = keys.vision_spatial_merge_size
    config["multimodal_projector_bias"] = "mm.1.bias" in file.tensors
    edge = keys.vision_preproc_image_size or keys.vision_image_size
    file.processor["size"] = {"longest_edge": edge}
    for name, tensor in file.tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # rows that turn together are paired
            rows = np.arange(tensor.shape[0])
            halves = rows * keys.vision_attention_head_count // len(rows) * 2 + rows % 2
            file.tensors[name] = picked_rows(tensor, np.argsort(halves, kind="stable"))
    in_layer = {f"attn_{x}": f"attention.{x[0]}_proj" for x in ("q", "k", "v", "out")}
    in_layer |= {f"ffn_{x}": f"feed_forward.{x}_proj" for x in ("gate", "up", "down")}
    in_layer |= dict(ln1="attention_norm", ln2="ffn_norm")
    others = {
        "v.patch_embd": "vision_tower.patch_conv",
        "v.pre_ln": "vision_tower.ln_pre",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        **{f"mm.{n}": f"multi_modal_projector.linear_{n}" for n in (1, 2)},
    }
    file.rename("vision_tower.transformer.layers", in_layer, others)
    return config


def _qwen(
    file: _File,
    model_type: str,
    mlp: Mapping[str, str],
    others: Mapping[str, str],
    **vision: object,
) -> Config:
    keys, metadata = file.keys, file.text.metadata
    config = file.wrapper(
        model_type, "<|image_pad|>", spatial_merge_size=keys.vision_spatial_merge_size, **vision
    )
    sections = metadata.get(f"{metadata['general.architecture']}.rope.dimension_sections")
    if not isinstance(sections, list):
        raise CheckpointError(f"{file.path} is not its own: it has no rope.dimension_sections")
    text = config["text_config"]
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": sections[:3]}
    area = (keys.vision_patch_size * keys.vision_spatial_merge_size) ** 2  # of a token
    file.processor["size"] = dict(shortest_edge=8 * area, longest_edge=4096 * area)
    kernel = "v.patch_embd.weight"
    file.join(kernel, [kernel, f"{kernel}.1"], as_frames=True)
    in_layer = dict(mlp, ln1="norm1", ln2="norm2", attn_qkv="attn.qkv", attn_out="attn.proj")
    file.rename("visual.blocks", in_layer, {"v.patch_embd": "visual.patch_embed.proj", **others})
    return config


def _qwen2_5_vl(file: _File) -> Config:
    for i in file.layers:
        for kind in ("weight", "bias"):
            file.join(f"v.blk.{i}.attn_qkv.{kind}", [f"v.blk.{i}.attn_{x}.{kind}" for x in "qkv"])
    mlp = {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
    others = {f"mm.{n}": f"visual.merger.mlp.{n}" for n in (0, 2)}
    others["v.post_ln"] = "visual.merger.ln_q"
    period = file.keys.vision_n_wa_pattern
    full = list(file.layers[period - 1 :: period])
    return _qwen(file, "qwen2_5_vl", mlp, others, fullatt_block_indexes=full)


def _qwen3_vl(file: _File) -> Config:
    others = {"v.position_embd": "visual.pos_embed", "v.post_ln": "visual.merger.norm"}
    others |= {"mm.0": "visual.merger.linear_fc1", "mm.2": "visual.merger.linear_fc2"}
    deep = [i for i, is_deep in enumerate(file.keys.vision_is_deepstack_layers) if is_deep]
    for nth, i in enumerate(deep):
        for short, own in dict(norm="norm", fc1="linear_fc1", fc2="linear_fc2").items():
            others[f"v.deepstack.{i}.{short}"] = f"visual.deepstack_merger_list.{nth}.{own}"
    wrappers = {"qwen3": "qwen3_vl", "qwen3_moe": "qwen3_vl_moe"}
    return _qwen(
        file,
        wrappers.get(file.text.config["model_type"], "qwen3_5"),
        dict(ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2"),
        others,
        num_position_embeddings=file.shape("v.position_embd.weight")[0],
        deepstack_visual_indexes=deep,
    )


# By `clip.projector_type`
_READERS: Mapping[str, Callable[[_File], Config]] = {
    "gemma3": _gemma3,
    "gemma4uv": _gemma4_unified,
    "gemma4v": _gemma4,
    "idefics3": _idefics3,
    "pixtral": _pixtral,
    "qwen2.5vl_merger": _qwen2_5_vl,
    "qwen3vl_merger": _qwen3_vl,
}


def open_mmproj(text: Checkpoint) -> tuple[Checkpoint, Config]:
    """Returns the tower beside a GGUF model as a checkpoint, and its processor's settings."""
    if (path := find_mmproj(text.path)) is None:
        raise CheckpointError("no mmproj file beside it is named after it, or after no model")
    file = _File(path, text)
    kind = file.keys.vision_projector_type or file.keys.projector_type
    if kind not in _READERS:
        known = ", ".join(_READERS)
        raise CheckpointError(f"{path} has the projector {kind!r}; these are supported: {known}")
    if (width := file.keys.vision_projection_dim) != text.config.get("hidden_size"):
        raise CheckpointError(f"{path} is not its own: that is for a hidden_size of {width}")
    config = _READERS[kind](file)
    return Checkpoint(path, config, "gguf", lambda _: file.tensors), file.processor
