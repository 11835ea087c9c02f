"""The HTTP front of `stretto.Engine`. Only `stretto.server` and `stretto serve` import it."""
