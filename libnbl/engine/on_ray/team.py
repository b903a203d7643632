"""A team whose members are Ray actors. Each holds some blocks of rows, and one task leads them.

The leader runs the head's own code, and sends each sum over rows to the members. A block can be rebuilt from its row
numbers and the current weights, so when a member is lost or joins, the blocks are dealt again and the fit goes on.
"""

import pickle
import time
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from threadpoolctl import threadpool_limits

from libnbl.blocks.team import Call, Cut, Team, added
from libnbl.engine.executor import Allocation, WorkerLost
from libnbl.engine.on_ray import settings as ray_settings
from libnbl.engine.running import local_worker
from libnbl.errors import first_line

_SECONDS_FOR_LATECOMERS = 3.0
_SECONDS_BETWEEN_CALLS_TO_JOIN = 0.5
_LARGEST_INLINE_MESSAGE = 100_000  # A larger one goes through the object store, and so only once to each node.
_LOSSES_PER_MEMBER = 4

# In a member's process: its worker, and the cuts that it has been sent.
_worker: Any = None
_cuts: dict[int, Cut] = {}


class Seat(NamedTuple):
    """An actor that has a `run` method, and what it may use."""

    actor: Any
    allocation: Allocation


def _join(evaluation: Any, allocation: Allocation) -> None:
    global _worker
    ray_settings.restore_home()
    _cuts.clear()
    _worker = local_worker(evaluation, allocation) if evaluation else None


def _answer(key: int, cut: bytes | None, call: bytes, blocks: list[int], released: list[int]) -> bytes | None:
    """Add up over these blocks. Returns None if the process has been restarted, and must join again."""
    if not _worker:
        return None
    for each in released:
        _worker.release(each)
        del _cuts[each]
    if cut:
        _cuts[key] = pickle.loads(cut)
    with threadpool_limits(1):
        return pickle.dumps(_worker.total(_cuts[key], pickle.loads(call), blocks))


class _Member:
    """What the leader knows of one actor. It takes part once `joining` is None."""

    def __init__(self, seat: Seat, evaluation: Any) -> None:
        self.actor, self.allocation = seat
        self.joining = self.actor.run.remote(_join, evaluation, self.allocation)
        self.blocks: dict[int, list[int]] = {}


class RayTeam(Team):
    """Leads the actors in these `seats`. `evaluation` is a list of the reference from which they read the features.

    `bytes_sent` counts the messages in both directions, and `losses` the times that a member has dropped out.
    """

    def __init__(self, seats: Sequence[Seat], evaluation: list[Any]) -> None:
        self._evaluation, self._most_losses = evaluation[0], _LOSSES_PER_MEMBER * len(seats)
        self._members = [_Member(seat, self._evaluation) for seat in seats]
        self._live: set[int] = set()
        self._cause, self.bytes_sent, self.losses = "", 0, 0
        ray.wait(joining := [member.joining for member in self._members])
        ray.wait(joining, num_returns=len(joining), timeout=_SECONDS_FOR_LATECOMERS)

    def total(self, cut: Cut, call: Call) -> Any:
        self._live.add(cut.key)
        try:
            while None in (answers := self._ask(cut, call)):
                pass
        finally:
            if not cut.make:
                self.release(cut.key)
        self.bytes_sent += sum(map(len, answers))
        return added(map(pickle.loads, answers))

    def release(self, key: int) -> None:
        self._live.discard(key)  # The members hear of it with the next call.

    def close(self) -> None:
        for member in self._members:
            member.actor.run.remote(_join, None, member.allocation)

    def _ask(self, cut: Cut, call: Call) -> list[Any]:
        """Give every block to one member, and return their answers, with None for each member that was lost."""
        members = self._ready()
        shares = deal(cut.count, [(each.allocation.cpus, each.blocks.get(cut.key, [])) for each in members])
        asked = [(member, share) for member, share in zip(members, shares, strict=True) if share]
        is_new = [cut.key not in member.blocks for member, _ in asked]
        of_cut, of_call = self._message(cut, sum(is_new)), self._message(call, len(asked))
        pending = []
        for (member, share), needs_cut in zip(asked, is_new, strict=True):
            released = [key for key in member.blocks if key not in self._live]
            member.blocks = {key: held for key, held in member.blocks.items() if key in self._live} | {cut.key: share}
            pending.append(
                member.actor.run.remote(_answer, cut.key, of_cut if needs_cut else None, of_call, share, released)
            )
        return [self._answer_of(member, reference) for (member, _), reference in zip(asked, pending, strict=True)]

    def _message(self, value: Any, copies: int) -> Any:
        message = cloudpickle.dumps(value) if copies else b""
        self.bytes_sent += copies * len(message)
        return ray.put(message) if len(message) > _LARGEST_INLINE_MESSAGE else message

    def _answer_of(self, member: _Member, reference: Any) -> Any:
        try:
            if (answer := ray.get(reference)) is not None:
                return answer
        except RayError as error:
            self._note(error)
        self.losses += 1
        if self.losses > self._most_losses:
            raise WorkerLost(f"the workers of a spread fit keep dying: {self._cause}")
        self._call_again(member)
        return None

    def _note(self, error: RayError) -> None:
        """Raise an error of the fit's own, and remember the cause of any other."""
        if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
            raise error.cause from error
        self._cause = first_line(error)

    def _call_again(self, member: _Member) -> None:
        member.blocks, member.joining = {}, member.actor.run.remote(_join, self._evaluation, member.allocation)

    def _ready(self) -> list[_Member]:
        """Take in the members that have joined, and drop those that are gone for good. Wait only if none is ready."""
        while self._members:
            for member in [each for each in self._members if each.joining]:
                if ray.wait([member.joining], timeout=0)[0]:
                    try:
                        member.joining = ray.get(member.joining)
                    except RayError as error:
                        self._note(error)
                        if isinstance(error, ActorUnavailableError):  # Ray may yet restart it.
                            self._call_again(member)
                        else:
                            self._members.remove(member)
            if ready := [member for member in self._members if not member.joining]:
                return ready
            time.sleep(_SECONDS_BETWEEN_CALLS_TO_JOIN)
        raise WorkerLost(f"every worker of a spread fit has died: {self._cause}")


def deal(count: int, members: Sequence[tuple[int, list[int]]]) -> list[list[int]]:
    """Share out `count` blocks in proportion to the members' cores. Each keeps what it can of those that it has."""
    edges = np.cumsum([0, *(cores for cores, _ in members)])
    quotas, free = np.diff(count * edges // edges[-1]).tolist(), dict.fromkeys(range(count))
    shares = []
    for (_, held), quota in zip(members, quotas, strict=True):
        shares.append([block for block in held if block in free][:quota])
        for block in shares[-1]:
            del free[block]
    left = iter(free)
    return [share + list(islice(left, quota - len(share))) for share, quota in zip(shares, quotas, strict=True)]
