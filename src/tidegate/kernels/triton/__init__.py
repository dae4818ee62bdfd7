"""Triton kernels: norms, the router's logits, rotation and attention."""
