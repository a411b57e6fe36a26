"""Fused layers that both front ends meet, written as the plain products inside them."""

from collections.abc import Sequence
from math import prod

from flopcli.core.ops import NO_BUFFER, Kind, Tensor, Work


def present(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple([tensor for tensor in tensors if tensor is not None])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor, kind: Kind = Kind.MATMUL) -> Work:
    """A product over the last axis of `x`."""
    return Work(kind, present(x, weight, bias), (output,), x.shape[-1])


def recurrent(
    x: Tensor,
    input_weight: Tensor,
    state_weight: Tensor,
    biases: Sequence[Tensor],
    output: Tensor,
    *,
    batch: int,
    initial_state: Tensor | None = None,
    projection: Tensor | None = None,
) -> list[Work]:
    """One direction of one RNN, GRU or LSTM layer. Weights are (gates x hidden, width)."""
    steps = prod(x.shape[:-1])
    gates, state_width = state_weight.shape
    first = min(batch, steps)
    # The first step stands apart because its state seldom needs a gradient.
    initial = Tensor((first, state_width), x.dtype, initial_state.buffer if initial_state else NO_BUFFER)
    later = Tensor((steps - first, state_width), x.dtype, output.buffer)
    state = output.shaped(steps, state_width)
    works = [
        Work(Kind.RECURRENT, (x, input_weight, *biases), (output.shaped(steps, gates),), x.shape[-1]),
        linear(initial, state_weight, None, output.shaped(first, gates), Kind.RECURRENT),
        linear(later, state_weight, None, output.shaped(steps - first, gates), Kind.RECURRENT),
        Work(Kind.ACTIVATION, (state,), (output.shaped(steps, gates),), 2),  # a sum and a squash for each gate
    ]
    if projection:
        works.append(linear(output.shaped(steps, projection.shape[1]), projection, None, state, Kind.RECURRENT))
    return works


def attention(query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> Work:
    """Operands are (..., tokens, width); the output's leading axes hold the query heads."""
    return Work(Kind.ATTENTION, (query, key, value), (output,))


def packed_attention(
    sources: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    *,
    batch: int,
    queries: int,
    keys: int,
    heads: int,
    key_heads: int,
    width: int,
    value_width: int,
) -> Work:
    """Attention on operands stored in any layout."""
    query, key, value = sources
    return attention(
        query.shaped(batch, heads, queries, width),
        key.shaped(batch, key_heads, keys, width),
        value.shaped(batch, key_heads, keys, value_width),
        output.shaped(batch, heads, queries, value_width),
    )


def adaptive_pool(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Work:
    """Windows that share out the input between the outputs."""
    return Work(Kind.POOL, inputs, outputs, -(-inputs[0].numel // max(outputs[0].numel, 1)))


def resample(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], mode: str) -> Work:
    """Nearest-neighbour only copies; other modes weigh 2 or 4 samples along each spatial axis."""
    if "nearest" in mode:
        return Work(Kind.COPY, inputs, outputs)
    taps = 2 if "linear" in mode else 4
    return Work(Kind.RESAMPLE, inputs, outputs, taps ** max(len(inputs[0].shape) - 2, 1))
