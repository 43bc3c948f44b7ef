"""Quantized safetensors: a layer's codes, scales and zero points become one matrix of blocks.

No weight changes its value. Sizes are taken from the tensors, so layers may differ in bits and in
group size, and any layer may have stayed in floats.
"""
