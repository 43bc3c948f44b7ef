"""Turns final states into tokens, logprobs, embeddings and class scores."""
