# SPDX-License-Identifier: Apache-2.0
"""Warnings that point at the caller."""

from __future__ import annotations

import sys
import warnings

from ._format import CopyWarning


def warn(message: str, category: type[Warning] = CopyWarning) -> None:
    """Warn, and point at the line that called this package."""
    frame, level = sys._getframe(), 1
    outermost = level
    while frame.f_back is not None:
        if frame.f_globals.get("__package__") == __package__:
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=outermost + 1)
