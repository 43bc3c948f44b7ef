"""The CPU backend: C++ kernels that give the same bits on every instruction set."""
