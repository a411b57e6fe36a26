"""Say what a neural network costs to run."""

from flopcli.api import CountError, count
from flopcli.core.ops import Op
from flopcli.core.result import Result, Totals
from flopcli.core.rules import register_rule
from flopcli.errors import FlopsError, UsageError
from flopcli.version import __version__

__all__ = ["CountError", "FlopsError", "Op", "Result", "Totals", "UsageError", "__version__", "count", "register_rule"]
