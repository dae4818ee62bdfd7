"""The Triton kernels compute norms, the router's logits, RoPE, attention and the gated delta net on every GPU."""
