"""Python loops that unroll into long graphs. Each takes a library, about how many ops to make, and two
64 x 64 float32 arrays."""

from collections.abc import Callable
from typing import Any


def pointwise(xp: Any, ops: int, x: Any, y: Any) -> Any:
    for step in range(ops // 4):
        x = xp.tanh(x * y + step / ops) - y
    return x


def stencil(xp: Any, ops: int, x: Any, y: Any) -> Any:
    x = x + y
    for _ in range(ops // 10):
        x[1:-1, 1:-1] = (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) * 0.25
    return x


def rows(xp: Any, ops: int, x: Any, y: Any) -> Any:
    x = x + y
    for step in range(ops // 5):
        x[step % 64] = x[step % 64 - 1] * 0.5 + y[step % 61]
    return x


def reductions(xp: Any, ops: int, x: Any, y: Any) -> Any:
    for _ in range(ops // 8):
        x = x / x.sum(0, keepdims=True)
        x = x / x.sum(1, keepdims=True) + y - 0.5 * y
    return x


def products(xp: Any, ops: int, x: Any, y: Any) -> Any:
    x = x[:4]
    for _ in range(ops // 3):
        x = xp.tanh(x @ y * 0.01)
    return x


def outputs(xp: Any, ops: int, x: Any, y: Any) -> Any:
    return [x * (step / ops) + y for step in range(ops // 2)]


def history(xp: Any, ops: int, x: Any, y: Any) -> Any:
    states = [x]
    for _ in range(ops // 2):
        states.append(states[-1] * 0.5 + y)
    return xp.stack(states)


def total(xp: Any, ops: int, x: Any, y: Any) -> Any:
    return sum((x * (step / ops) + y).sum() for step in range(ops // 4))


LOOPS: dict[str, Callable[..., Any]] = {
    loop.__name__: loop for loop in (pointwise, stencil, rows, reductions, products, outputs, history, total)
}
