from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

def update(
    name: str,
    states: tuple[list[_Array], ...],
    gradients: list[Any],
    rates: list[_Array],
    settings: tuple[float, ...] = (),
    lazy: bool = True,
    powers: tuple[list[_Array], ...] = (),
) -> None: ...
def scaled(arrays: list[_Array], factor: float) -> list[_Array]: ...
def lamb(
    parameters: list[_Array],
    first_moments: list[_Array],
    second_moments: list[_Array],
    gradients: list[Any],
    rates: list[_Array],
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
) -> None: ...
def lars_momentum(
    parameters: list[_Array],
    velocities: list[_Array],
    gradients: list[Any],
    rates: list[_Array],
    mu: float,
    coefficient: float,
    weight_decay: float,
) -> None: ...
def merge_rows(rows: _Array, values: _Array, height: int) -> tuple[_Array, _Array]: ...
def norm(arrays: list[_Array]) -> float: ...
