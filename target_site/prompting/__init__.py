"""Click, box and propagation prompts: their API side, and the inference process that answers them."""
