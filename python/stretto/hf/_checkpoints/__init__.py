"""Quantized checkpoints as transformers, vLLM, compressed-tensors and ModelOpt read and write them."""
