"""What every source returns."""

from abc import ABC, abstractmethod

from flopcli.core.request import Plan, Request


class Model(ABC):
    """An opened model, ready to be counted at any input."""

    format: str  # "PyTorch" or "ONNX"
    cacheable = True  # False once a count has used content that the cache key leaves out

    @abstractmethod
    def plan(self, request: Request) -> Plan:
        """The inputs that the model really takes for this request."""
