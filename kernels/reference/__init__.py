"""The op interface in plain NumPy: slow, readable, and the definition of every backend's bits.

With the CPU's arithmetic it gives the CPU backend's bits. With a GPU family's, products of 16-bit
floats take the tensor cores' step, and every other op stays as it is. A NaN's sign and payload are
not defined.
"""
