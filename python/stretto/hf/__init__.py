"""Runs transformers models on Stretto. Use `stretto.patch`; nothing in this package is public."""
