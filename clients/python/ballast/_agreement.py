"""Keeps replicas that hold different versions of a weight from answering.

A survey asks every replica that can be reached for its versions of some weights. Each reply to a
computation has a digest of the versions that it used, and once a survey has vouched for a digest,
replies that bear it need no other. So a steady call is one round trip, and the first answer from
changed weights, or from a replica that has been away, brings a new survey before it is accepted.

Nothing says which of two versions is the newer, unless this client saw a replica go from one to the
other. So a disagreement is waited out, as a replacement on its way round, and is then an error.
"""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import grpc

from ballast._connection import Connection
from ballast._errors import Error, UnansweredError, is_transient
from ballast._runtime import Runtime
from ballast.v1 import weights_pb2

_T = TypeVar("_T")

Names: TypeAlias = frozenset[str]

_DELETED = "deleted"  # In place of a version. A replica that never had the weight has no say.
_SURVEY_SECONDS = 5.0  # A replica that takes longer counts as down.
_STRANGER_SECONDS = 3.0  # The wait for replicas that were never seen to agree.
_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5
_MOST_PACTS = 4096


@dataclass
class Holdings:
    """What one replica said in a survey."""

    weights: list[weights_pb2.Weight]
    versions: dict[str, str]
    gaps: int


Survey: TypeAlias = dict[Connection, Holdings]


@dataclass
class Pact:
    """Some weights on which the replicas agreed, and the digests that stand for those versions."""

    versions: dict[Connection, dict[str, str]]
    gaps: dict[Connection, int]
    digests: set[str] = field(default_factory=set)

    def foresees(self, connection: Connection, error: Error) -> bool:
        """Whether `error` is for a weight that the replica was known to lack."""
        held = self.versions.get(connection)
        lacks = held is not None and error.subject not in held
        return lacks and error.reason == "weight_not_found"


@dataclass
class _History:
    """One weight's newest version, and the replicas on which any other would be newer still."""

    version: str = ""
    witnesses: set[Connection] = field(default_factory=set)
    give_up: float | None = None  # When the present disagreement stops being waited for.


def _versions(weights: Iterable[weights_pb2.Weight]) -> dict[str, str]:
    """By name. If a weight differs among a replica's devices, its version lists them."""
    by_device: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for weight in weights:
        by_device[weight.name][weight.device] = weight.version
    return {
        name: min(of.values()) if len({*of.values()}) == 1 else str(of)
        for name, of in by_device.items()
    }


def _ask(connection: Connection, scope: Names | str, timeout: float | None) -> Holdings:
    is_prefix = isinstance(scope, str)
    prefix = scope if isinstance(scope, str) else os.path.commonprefix(list(scope))  # noqa: RUF071
    request = weights_pb2.ListWeightsRequest(prefix=prefix, with_deleted=True)
    gaps = connection.gaps
    pages = list(connection.pages(request, weights_pb2.ListWeightsResponse, timeout))
    weights = [w for page in pages for w in page.weights if is_prefix or w.name in scope]
    deleted = [name for page in pages for name in page.deleted if is_prefix or name in scope]
    return Holdings(weights, dict.fromkeys(deleted, _DELETED) | _versions(weights), gaps)


def _disagreement(name: str, versions: Mapping[Connection, str]) -> Error:
    accounts = sorted(
        f"{connection.address} has " + ("deleted it" if held == _DELETED else f"version {held}")
        for connection, held in versions.items()
    )
    message = (
        f"the replicas disagree about weight {name!r}: {', '.join(accounts)}. "
        "Upload, load or delete it again on all of them"
    )
    return Error(grpc.StatusCode.FAILED_PRECONDITION, message, "replicas_disagree", name)


class Agreement:
    """`members` gives the replicas of the moment. `patience` is the client's `retry_for`."""

    def __init__(
        self, runtime: Runtime, members: Callable[[], Collection[Connection]], patience: float
    ) -> None:
        self._runtime = runtime
        self._members = members
        self._patience = patience
        self._lock = threading.Lock()  # Never held across a call.
        self._pacts: dict[Names, Pact] = {}
        self._histories: defaultdict[str, _History] = defaultdict(_History)

    def concerns(self, connection: Connection) -> bool:
        """Whether it has others to agree with. One that left DNS only finishes its workspaces."""
        members = self._members()
        return len(members) > 1 and connection in members

    def run(
        self,
        connection: Connection,
        names: Names,
        call: Callable[[], _T],
        digest: Callable[[_T], str] | None = None,
    ) -> _T:
        """`call()`, which uses `names` on `connection`, if the replicas agree about them.

        Raises `UnansweredError` if the call may have run, but its answer cannot be trusted.
        """
        if not names or not self.concerns(connection):
            return call()
        pact = self._pacts.get(names) or self._make_pact(names, self.settle(names))
        held = pact.versions.get(connection)
        try:
            result = call()
        except Error as error:
            unrelated = is_transient(error) or isinstance(error, UnansweredError)
            if not unrelated and not pact.foresees(connection, error):
                self._vouch(connection, names)  # It may have failed for being out of step.
            raise
        mark = digest(result) if digest else None
        unbroken = pact.gaps.get(connection) == connection.gaps and self._pacts.get(names) is pact
        if not (unbroken and mark in pact.digests):
            renewed = self._vouch(connection, names)
            # If the weights changed meanwhile, the digest may stand for either version.
            if mark is not None and renewed.versions.get(connection) == held:
                renewed.digests.add(mark)
        return result

    def survey(self, scope: Names | str, required: Connection | None = None) -> Survey:
        """Asks about some names, or a prefix. One that fails is left out, unless `required`."""
        survey: Survey = {}
        for connection in self._members():
            try:
                timeout = None if connection is required else _SURVEY_SECONDS
                survey[connection] = _ask(connection, scope, timeout)
            except Error:
                if connection is required:
                    raise
        return survey

    def settle(
        self, scope: Names | str, required: Connection | None = None, first: Survey | None = None
    ) -> Survey:
        """Repeats a survey, of which the `first` may be given, until the replicas agree."""
        survey = first or self.survey(scope, required)
        pause = _FIRST_PAUSE_SECONDS
        while disputes := self.judge(survey):
            give_up, error = min(disputes, key=lambda dispute: dispute[0])
            if time.monotonic() >= give_up:
                raise error
            self._runtime.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            survey = self.survey(scope, required)
        return survey

    def judge(self, survey: Survey) -> list[tuple[float, Error]]:
        """Learns from `survey`. Returns each disagreement, with the time to stop waiting for it."""
        disputes = []
        unsettled = set()
        with self._lock:
            for name in sorted({name for of in survey.values() for name in of.versions}):
                history = self._histories[name]
                before = history.version
                if versions := self._conflict(name, survey, history):
                    patience = self._patience if before else min(self._patience, _STRANGER_SECONDS)
                    history.give_up = history.give_up or time.monotonic() + patience
                    disputes.append((history.give_up, _disagreement(name, versions)))
                else:
                    history.give_up = None
                if versions or history.version != before:
                    unsettled.add(name)
            if unsettled:
                self._pacts = {of: p for of, p in self._pacts.items() if unsettled.isdisjoint(of)}
        return disputes

    def _conflict(self, name: str, survey: Survey, history: _History) -> dict[Connection, str]:
        """Brings `history` up to date. Returns who has which version, if any is outdated."""
        held = {c: of.versions[name] for c, of in survey.items() if name in of.versions}
        history.witnesses.intersection_update(self._members())
        moved = [v for c, v in held.items() if c in history.witnesses and v != history.version]
        if moved:
            history.version, history.witnesses = moved[0], set()
        elif not history.witnesses:
            if len({*held.values()}) > 1:
                return held
            history.version = min(held.values())
        newest = history.version
        history.witnesses.update(c for c in survey if held.get(c, newest) == newest)
        if all(version == newest for version in held.values()):
            return {}
        absent = history.witnesses - survey.keys()
        return dict.fromkeys(absent, newest) | held

    def _vouch(self, connection: Connection, names: Names) -> Pact:
        """Makes sure that what `connection` has just answered from is what all agree on."""
        try:
            first = self.survey(names, connection)
            last = self.settle(names, connection, first)
        except Error as error:
            raise UnansweredError(error.code, error.message, error.reason, error.subject) from None
        if connection not in last or last[connection].versions != first[connection].versions:
            message = f"{connection.address}: its weights changed during the call"
            raise UnansweredError(grpc.StatusCode.UNAVAILABLE, message)
        return self._make_pact(names, last)

    def _make_pact(self, names: Names, survey: Survey) -> Pact:
        versions = {connection: of.versions for connection, of in survey.items()}
        gaps = {connection: of.gaps for connection, of in survey.items()}
        with self._lock:
            if len(self._pacts) >= _MOST_PACTS:
                self._pacts = {}
            # `judge` has dropped the old one if any version changed.
            pact = self._pacts.setdefault(names, Pact(versions, gaps))
            pact.versions, pact.gaps = versions, gaps
            return pact
