"""Reads checkpoints, and writes their tensors into device memory."""
