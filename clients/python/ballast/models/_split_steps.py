"""`run_steps` for a split model: one request for each stage, and the loop in the client."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence

import numpy as np

from ballast import _tensors
from ballast._errors import Error, invalid
from ballast._program import Program
from ballast._shapes import SEQUENCES, TOKENS
from ballast._stepping import Loop, Step, divided, rows_of_each, step_all
from ballast._tensors import Array
from ballast._workspace import Workspace
from ballast.models._cutting import token_outputs

Values = dict[str, Array]


def step_stages(
    whole: Program,
    stages: Sequence[Program],
    chains: Sequence[Sequence[Workspace]],
    inputs: Mapping[str, Array],
    lengths: Sequence[int] | None,
    loop: Loop,
) -> Generator[Step, None, None]:
    """Each of `chains` has one text's workspace for each stage."""
    values = dict(enumerate(_divided(whole, inputs, lengths, len(chains))))
    for _ in range(loop.steps):
        failures: dict[int, Error] = {}
        for place, stage in enumerate(stages):
            if values:
                failures |= _step_stage(stage, place, chains, values)
        names = whole._outputs if values else ()
        outputs = {name: np.concatenate([own[name] for own in values.values()]) for name in names}
        reached = [chain[-1].length for chain in chains]
        yield Step(list(values), outputs, failures)

        if reached != [chain[-1].length for chain in chains]:
            return  # Another call has used one of the workspaces.
        for index, own in list(values.items()):
            own |= {name: own[output] for output, name in loop.feed.items()}
            if loop.stop_output and np.isin(own[loop.stop_output], list(loop.stop_values)).any():
                del values[index]
        if not values:
            return


def _divided(
    whole: Program, inputs: Mapping[str, Array], lengths: Sequence[int] | None, count: int
) -> list[Values]:
    if inputs.keys() != whole._inputs.keys():
        raise invalid(f"the program takes the inputs {list(whole._inputs)}, not {list(inputs)}")
    values: list[Values] = [{} for _ in range(count)]
    for name, kind in whole._inputs.items():
        array = _tensors.as_value(inputs[name], kind.dtype)
        parts = [array] * count
        if kind.shape[:1] in ((TOKENS,), (SEQUENCES,)) and lengths is not None:
            rows = lengths if kind.shape[0] == TOKENS else [1] * count
            if len(rows) != count or array.shape[:1] != (sum(rows),):
                raise invalid(f"input {name!r} has shape {array.shape}, and lengths is {lengths}")
            parts = rows_of_each(array, rows)
        for own, part in zip(values, parts, strict=True):
            own[name] = part
    return values


def _step_stage(
    stage: Program, place: int, chains: Sequence[Sequence[Workspace]], values: dict[int, Values]
) -> dict[int, Error]:
    """Adds the stage's outputs to `values`, and takes out the texts that fail."""
    indices, given = list(values), list(values.values())
    for chain in (chains[index] for index in indices):
        if chain[place].length > chain[-1].length:
            chain[place]._step_back(chain[-1].length)
    inputs: Values = {}
    for name, kind in stage._inputs.items():
        has_rows = kind.shape[:1] in ((TOKENS,), (SEQUENCES,))
        inputs[name] = np.concatenate([own[name] for own in given]) if has_rows else given[0][name]
    packed = next(name for name, kind in stage._inputs.items() if kind.shape[:1] == (TOKENS,))
    lengths = [len(own[packed]) for own in given]

    workspaces = [chains[index][place] for index in indices]
    by_token = token_outputs(stage) if len(set(lengths)) > 1 else ()
    (step,) = step_all(stage, workspaces, inputs, lengths, Loop(1))
    for name, parts in divided(step.outputs, [lengths[i] for i in step.stepped], by_token).items():
        for i, part in zip(step.stepped, parts, strict=True):
            given[i][name] = part
    for i in step.failures:
        del values[indices[i]]
    return {indices[i]: error for i, error in step.failures.items()}
