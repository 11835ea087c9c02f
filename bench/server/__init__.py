"""Measures `stretto serve` from outside. docs/server.md has the commands."""
