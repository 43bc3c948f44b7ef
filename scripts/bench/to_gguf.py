"""`to_gguf.py FOLDER OUT`: a bfloat16 Llama checkpoint as a GGUF with the very same weights.

It runs in llama.cpp's environment. The file has no tokenizer, as the benchmark sends token ids.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np


def read_tensors(folder):
    """NumPy has no bfloat16, so the safetensors package cannot do this without torch."""
    for path in sorted(folder.glob("*.safetensors")):
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        header = json.loads(data[8:start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                sys.exit(f"{name} is {entry['dtype']}; llama.cpp is compared on bfloat16 only")
            first, end = entry["data_offsets"]
            yield name, data[start + first : start + end].view(np.uint16).reshape(entry["shape"])


def main(folder, out):
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
        sys.exit("llama.cpp is compared only on Llama models without rotary scaling")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope.get("rope_theta") or config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, bits in read_tensors(folder):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbouring elements together, not a head's two halves.
            bits = (
                bits.reshape(-1, 2, head_dim // 2, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
            )
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if bits.ndim == 1:
            writer.add_tensor(target, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(target, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
