"""Makes the layers of any module run as fused graphs. What only transformers needs is in `hf`."""
