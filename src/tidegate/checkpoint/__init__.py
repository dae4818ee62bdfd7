"""Files to a config, a tokenizer and named tensors with a format."""
