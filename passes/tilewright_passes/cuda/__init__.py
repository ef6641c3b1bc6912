"""Turns calls of CUDA C++ into inline PTX, with NVRTC."""
