"""The op interface in plain NumPy: slow, readable, and the oracle for the other backends.

Arithmetic is in float64. It rounds when it is stored, and to float32 between the steps of a fused
op. Every op walks its rows one by one, so a row's bits cannot depend on the batch. They are not
the bits of any other backend, but for a product with a quantized matrix.
"""
