"""The sections for `stretto.Engine`."""
