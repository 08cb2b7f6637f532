"""Where a decoder runs: whole on one device, or split by layers into stages.

Each stage has its own weights and its own workspace, and the client carries a step from one to the
next. No stage waits for another, so different clients' steps overlap.
"""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Collection, Generator, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from ballast._client import Client
from ballast._compute import weights_of
from ballast._errors import invalid
from ballast._op import Operand, Options
from ballast._program import Program
from ballast._records import TensorType, WorkspaceInfo
from ballast._stepping import Loop, Step
from ballast._tensors import Array
from ballast._workspace import Workspace
from ballast.models._cutting import Layers
from ballast.models._file import ModelFile, Place, unsupported
from ballast.models._split_steps import step_stages
from ballast.v1 import program_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Placement(Protocol):
    def bind(self, program: Program) -> Program:
        """A step of the whole model, made ready to run in this placement's workspaces."""

    def workspace(self, program: Program) -> Workspace:
        """For a program that `bind` gave."""

    def shares(self, program: Program) -> list[tuple[Place, Collection[str]]]:
        """The weights that a step of the whole model uses in each place."""


def places_of(client: Client | Sequence[Client], device: str | Sequence[str] | None) -> list[Place]:
    """One for each stage. A single client or device serves them all."""
    clients = list(client) if isinstance(client, Sequence) else [client]
    devices = [device] if device is None or isinstance(device, str) else list(device)
    if not all(isinstance(each, Client) for each in clients):
        raise invalid(f"a model takes a Client, or a list of them, not {client!r}")
    counts = {len(clients), len(devices)}
    if 0 in counts or len(counts - {1}) > 1:
        raise invalid(f"{len(clients)} clients and {len(devices)} devices do not make pairs")
    return [Place(clients[i % len(clients)], devices[i % len(devices)]) for i in range(max(counts))]


class Whole:
    def __init__(self, file: ModelFile, place: Place) -> None:
        self._file = file
        self._place = place

    def bind(self, program: Program) -> Program:
        return self._file.bind(program)

    def workspace(self, program: Program) -> Workspace:
        return self._place.client.workspace(program, device=self._place.device)

    def shares(self, program: Program) -> list[tuple[Place, Collection[str]]]:
        return [(self._place, weights_of(program))]


class Split:
    """Making one shares the file's weights out, so it comes before the file is loaded.

    `programs` between them use every weight. `counts` has each stage's number of layers.
    """

    def __init__(
        self,
        file: ModelFile,
        places: Sequence[Place],
        programs: Sequence[Program],
        counts: Sequence[int] | None,
    ) -> None:
        self._file = file
        self._places = places
        models = [*map(Layers, programs)]
        cuts = _cuts(file, models[0], len(places), counts)
        self._spans = [*itertools.pairwise([0, *cuts, models[0].count])]
        self._held = [{w for model in models for w in model.weights(*span)} for span in self._spans]
        file.share_out([*zip(places, self._held, strict=True)])

    def bind(self, program: Program) -> Program:
        layers, stages = self._layers(program), []
        types: dict[int, TensorType] = {}
        used = [layers.weights(*span) & self._file.sizes().keys() for span in self._spans]
        self._hold(used)
        for (client, device), (start, stop), weights in zip(
            self._places, self._spans, used, strict=True
        ):
            if stop < layers.count:
                draft = self._file.bind(layers.piece(start, stop, types), weights)
                check = functools.partial(client.register, draft, device=device)
                (types[stop],) = self._file.retrying(check).values()
            stages.append(self._file.bind(layers.piece(start, stop, types), weights))
        return SplitProgram(program, stages)

    def workspace(self, program: Program) -> Workspace:
        assert isinstance(program, SplitProgram)
        return SplitWorkspace(self._places, program)

    def shares(self, program: Program) -> list[tuple[Place, Collection[str]]]:
        layers = self._layers(program)
        spans = zip(self._places, self._spans, strict=True)
        return [(place, layers.weights(*span)) for place, span in spans]

    def _hold(self, used: Sequence[set[str]]) -> None:
        """A hook may use weights of another stage, as a logit lens does the head's."""
        held = [own | more for own, more in zip(self._held, used, strict=True)]
        if held == self._held:
            return
        try:
            self._file.share_out([*zip(self._places, held, strict=True)])
            self._file.load()
            self._held = held
        finally:
            self._file.share_out([*zip(self._places, self._held, strict=True)])

    def _layers(self, program: Program) -> Layers:
        layers = Layers(program)
        *cuts, count = (stop for _, stop in self._spans)
        if layers.count != count or not layers.cuts.keys() >= set(cuts):
            why = "a hook may have no KV cache, and pass nothing but its result to a later stage"
            raise unsupported(f"{self._file.path} is split, so {why}")
        return layers


def _cuts(file: ModelFile, layers: Layers, stages: int, counts: Sequence[int] | None) -> list[int]:
    """How many layers lie before each stage but the first."""
    if stages > layers.count:
        raise invalid(f"{file.path} has {layers.count} layers, too few for {stages} devices")
    tangled = f"{file.path} cannot be split so: its layers pass on more than one tensor"
    if counts is None:
        if len(layers.cuts) < stages - 1:
            raise unsupported(tangled)
        return layers.even_cuts(stages, file.sizes())
    positive = all(isinstance(count, numbers.Integral) and count > 0 for count in counts)
    if not positive or len(counts) != stages or sum(counts) != layers.count:
        wanted = f"{stages} positive numbers that add up to {layers.count}"
        raise invalid(f"layers is {list(counts)}, not {wanted}")
    cuts = [*itertools.accumulate(counts[:-1])]
    if not layers.cuts.keys() >= set(cuts):
        raise unsupported(tangled)
    return cuts


class SplitProgram(Program):
    """A step of a split model. Each of its `stages` takes the output of the one before."""

    def __init__(self, whole: Program, stages: Sequence[Program]) -> None:
        super().__init__()
        self.stages = tuple(stages)
        self._message, self._inputs, self._outputs = whole._message, whole._inputs, whole._outputs

    def _to_proto(self) -> program_pb2.Program:
        raise invalid("a split model runs only in a workspace from its own workspace()")


class SplitWorkspace(Workspace):
    """The last stage's workspace, which takes those of the earlier stages along.

    A step counts once the last stage has run it. If it broke off before that, the earlier stages
    are ahead, and are cut back before the next.
    """

    def __init__(self, places: Sequence[Place], program: SplitProgram) -> None:
        *earlier, (last, stage) = zip(places, program.stages, strict=True)
        with ExitStack() as opened:
            self._earlier = [
                opened.enter_context(client.workspace(each, device=device))
                for (client, device), each in earlier
            ]
            create = last.client._workspace_maker(stage, None)
            super().__init__(last.client, create(last.device), create)
            opened.pop_all()

    def run(
        self, program: Program, inputs: Mapping[str, Operand], **options: Unpack[Options]
    ) -> dict[str, Array]:
        if not isinstance(program, SplitProgram):
            return super().run(program, inputs, **options)
        *stages, last = program.stages
        if len(stages) != len(self._earlier):
            raise invalid("the workspace is that of a model which is split in another way")
        if inputs.keys() != program._inputs.keys():
            raise invalid(f"the program takes {list(program._inputs)}, not {list(inputs)}")
        values = dict(inputs)
        with self._lock:
            position = self.length if options.get("position") is None else options["position"]
            for stage, workspace in zip(stages, self._earlier, strict=True):
                if workspace.length > self.length:
                    workspace.truncate(self.length)
                given = {name: values[name] for name in stage._inputs}
                lengths = options.get("lengths")
                values |= workspace.run(stage, given, position=position, lengths=lengths)
            values |= super().run(last, {name: values[name] for name in last._inputs}, **options)
        return {name: values[name] for name in program._outputs}

    def info(self) -> WorkspaceInfo:
        """The last stage's, with the memory of all."""
        stages = [*(workspace.info() for workspace in self._earlier), super().info()]
        return replace(
            stages[-1],
            resident_bytes=sum(stage.resident_bytes for stage in stages),
            swapped_bytes=sum(stage.swapped_bytes for stage in stages),
        )

    def fork(self) -> Workspace:
        with self._lock, ExitStack() as opened:
            earlier = [opened.enter_context(workspace.fork()) for workspace in self._earlier]
            branch = super().fork()
            opened.pop_all()
        assert isinstance(branch, SplitWorkspace)
        branch._earlier = earlier
        return branch

    def truncate(self, length: int) -> None:
        with self._lock:
            super().truncate(length)
            for workspace in self._earlier:
                workspace.truncate(min(length, workspace.length))

    def close(self) -> None:
        with ExitStack() as closing:
            for workspace in self._earlier:
                closing.push(workspace)
            super().close()

    def _reopen(self) -> None:
        with self._lock:
            for workspace in self._earlier:
                workspace._reopen()
            super()._reopen()

    def _site(self) -> Hashable:
        return (*(each._site() for each in self._earlier), super()._site())

    def _step_all(
        self,
        program: Program,
        workspaces: Sequence[Workspace],
        inputs: Mapping[str, Array],
        lengths: Sequence[int] | None,
        loop: Loop,
    ) -> Generator[Step, None, None]:
        if not isinstance(program, SplitProgram):
            return super()._step_all(program, workspaces, inputs, lengths, loop)
        if len(program.stages) != len(self._earlier) + 1:
            raise invalid("the workspace is that of a model which is split in another way")
        chains = [[*w._earlier, w] for w in workspaces if isinstance(w, SplitWorkspace)]
        return step_stages(program, program.stages, chains, inputs, lengths, loop)
