"""Serves the models that embed or rerank. They need no cache, so each text takes one forward pass."""
