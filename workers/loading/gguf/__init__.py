"""GGUF files, presented as a transformers config and tensors under transformers' names."""
