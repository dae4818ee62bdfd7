"""Arithmetic: plain PyTorch twins, Triton, CUDA and the CPU library."""
