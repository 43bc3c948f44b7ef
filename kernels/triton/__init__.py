"""The op interface in Triton, for NVIDIA GPUs and for Triton's interpreter."""
