"""An object that lives on one node, in a Ray actor that reserves nothing."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestra.cluster.base import Station

_CALLS_AT_ONCE = 4


@ray.remote
class _Keeper:
    """Ray sends this class by value, so a node without Orchestra can still say what it lacks."""

    def __init__(self, recipe: bytes) -> None:
        self._error: Exception | None = None
        try:
            make, arguments = pickle.loads(recipe)
            self._kept = make(*arguments)
        except Exception as error:
            self._error = error

    def call(self, method: str, arguments: bytes) -> Any:
        if self._error:
            raise self._error
        return getattr(self._kept, method)(*pickle.loads(arguments))


class RayStation(Station):
    def __init__(self, node: str, make: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._actor: Any = _Keeper.options(  # type: ignore[attr-defined]
            num_cpus=0,
            max_concurrency=_CALLS_AT_ONCE,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(pickle.dumps((make, arguments)))

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def relay(done: Future[Any]) -> None:
            if (error := done.exception()) is None:
                answer.set_result(done.result())
            elif isinstance(error, ray.exceptions.RayTaskError):
                answer.set_exception(error.cause)
            else:
                answer.set_exception(error)

        if (actor := self._actor) is None:  # Ray may be shut down, and a call would start it anew.
            answer.set_exception(ConnectionError("it has been closed"))
        else:
            actor.call.remote(method, pickle.dumps(arguments)).future().add_done_callback(relay)
        return answer

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            ray.kill(actor)
