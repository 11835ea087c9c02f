"""Optimizers."""

from stretto.optim._groups import parameter_groups
from stretto.optim._muon import Muon

__all__ = ["Muon", "parameter_groups"]
