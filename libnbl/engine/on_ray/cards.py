"""One Ray actor for each GPU.

CUDA reads `CUDA_VISIBLE_DEVICES` once per process, and Ray may hand an idle worker any card. An actor keeps its own.
It reserves nothing else, so a card that is idle, or that torch cannot use, takes no core or memory from other tasks.
"""

import socket
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from libnbl.backbones.encoder import Gpu
from libnbl.engine.executor import TASKS_PER_SLOT, Allocation, Task
from libnbl.errors import first_line

_FAILED_STARTS_PER_CARD = 3
_SECONDS_FOR_A_NODE = 600  # How long an autoscaler is given to start one.
_SECONDS_IDLE = 10  # Then the card is given back, for other jobs or for the autoscaler to stop its node.


class Process:
    """An actor that runs whatever it is sent."""

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


def _describe(_: Allocation) -> tuple[str, str, Gpu]:
    from libnbl.backbones.gpu import find_gpu

    context = ray.get_runtime_context()
    name = f"GPU {context.get_accelerator_ids()['GPU'][0]} of node {socket.gethostname()}"
    return context.get_node_id(), name, find_gpu()


@dataclass(eq=False)
class Card:
    """An actor and the tasks that it has. `node` and `gpu` are known once it has answered with its `description`."""

    actor: Any
    description: Future[Any]
    node: str = ""
    gpu: Gpu | None = None
    tasks: list[Task] = field(default_factory=list)
    used_at: float = field(default_factory=time.monotonic)

    def has_room_for(self, task: Task) -> bool:
        return len(self.tasks) < TASKS_PER_SLOT and all(task.overlaps and each.overlaps for each in self.tasks)


class Cards:
    """The actors of one study, at most `limit` of them if that is not None. `call` runs a task's body on a worker.

    The actor of an unusable card stays, so that Ray does not offer that card again.
    """

    def __init__(self, call: Callable[..., Any], limit: int | None) -> None:
        self._call, self.limit = call, limit
        self._class: Any = ray.remote(Process).options(num_gpus=1, num_cpus=0, max_concurrency=TASKS_PER_SLOT)
        self._cards: list[Card] = []
        self._failed_starts = 0
        self.notes: dict[str, None] = {}
        # The least of any card so far, which is None before the first.
        self.fit_memory: int | None = None

    @property
    def ready(self) -> list[Card]:
        return [card for card in self._cards if card.gpu and not card.gpu.fault]

    @property
    def unusable(self) -> int:
        return sum(bool(card.gpu and card.gpu.fault) for card in self._cards)

    @property
    def is_awaiting_first(self) -> bool:
        """Whether cards have been asked for, and none has come yet."""
        return bool(self._cards) and not any(card.gpu for card in self._cards)

    def start(self, count: int) -> None:
        """Bring the number of usable and awaited cards up to `count`. An autoscaler starts nodes for those awaited."""
        for _ in range(count - len(self._cards) + self.unusable):
            actor = self._class.remote()
            self._cards.append(Card(actor, actor.run.remote(self._call, _describe, Allocation(gpus=1), False).future()))

    def read_answers(self) -> None:
        """Take in the description of each actor that has started since the last call."""
        for card in [card for card in self._cards if not card.gpu and card.description.done()]:
            if error := card.description.exception():
                self._failed_starts += 1
                if self._failed_starts >= _FAILED_STARTS_PER_CARD * len(self._cards):
                    self.limit = len(self.ready)
                    self.notes[f"A GPU is not used, because its process dies as it starts: {first_line(error)}"] = None
                self.stop(card)
                continue
            card.node, name, gpu = card.description.result()
            card.gpu, card.used_at = gpu, time.monotonic()
            if gpu.fault:
                self.notes[gpu.note(name)] = None
            elif self.fit_memory is None or gpu.fit_memory < self.fit_memory:
                self.fit_memory = gpu.fit_memory

    def stop_unneeded(self, live_nodes: Collection[str]) -> None:
        """Stop the actors that are idle, that have been awaited for too long, or whose node has left."""
        for card in list(self._cards):
            unused_for = 0 if card.tasks or (card.gpu and card.gpu.fault) else time.monotonic() - card.used_at
            if unused_for > (_SECONDS_IDLE if card.gpu else _SECONDS_FOR_A_NODE) or card.node not in ("", *live_nodes):
                self.stop(card)

    def free_for(self, task: Task) -> list[Card]:
        """List the cards that have room for the task, the least busy first."""
        return sorted((card for card in self.ready if card.has_room_for(task)), key=lambda card: len(card.tasks))

    @contextmanager
    def lend(self, card: Card, task: Task, memory: int) -> Iterator[Any]:
        """Count the task as the card's. Gives a reference that is ready once its `memory` is reserved on that node.

        An error stops the actor, since CUDA may not recover from it and Ray cannot interrupt an actor's thread.
        """
        room = placement_group([{"memory": memory}], bundle_label_selector=[{"ray.io/node-id": card.node}])
        card.tasks.append(task)
        try:
            yield room.ready()
        except BaseException:
            self.stop(card)
            raise
        finally:
            card.tasks.remove(task)
            card.used_at = time.monotonic()
            remove_placement_group(room)

    def stop(self, card: Card) -> None:
        if card in self._cards:
            self._cards.remove(card)
            ray.kill(card.actor)

    def close(self) -> None:
        for card in list(self._cards):
            self.stop(card)
