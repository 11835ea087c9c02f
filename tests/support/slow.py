"""Marks the further variants of a costly test, which `make test` runs and CI leaves out."""

from collections.abc import Iterable
from typing import Any

import pytest


def slow(*values: Any) -> Any:
    """One case of a parametrised test."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(kept: Iterable[Any], cases: Iterable[Any]) -> list[Any]:
    """All of `cases`, of which CI runs those that are `kept`."""
    usual = list(kept)
    return [each if each in usual else slow(each) for each in cases]
