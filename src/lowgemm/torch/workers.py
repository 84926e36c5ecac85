"""Making many layers side by side, with a progress bar on a terminal."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Self

import torch

from lowgemm.model.bars import Bar

_QUIET_SECONDS = 1  # before the bar appears


class Workers:
    """As many threads as torch has. No task queues, so few temporaries are alive at once."""

    def __init__(
        self, title: str, total: int, unit: str = " weights", shows_progress: bool = True
    ) -> None:
        self._threads, self._tasks = torch.get_num_threads(), list[Future[Any]]()
        self._pool, self._running = ThreadPoolExecutor(self._threads), dict[Future[Any], int]()
        self._bar = Bar(
            desc=title,
            total=total,
            leave=False,
            unit=unit,
            unit_scale=True,
            delay=_QUIET_SECONDS,
            disable=None if shows_progress else True,
        )

    def start(self, task: Callable[[], Any], size: int) -> None:
        self._wait_for(self._threads - 1)
        self._tasks.append(self._pool.submit(task))
        self._running[self._tasks[-1]] = size

    def results(self) -> list[Any]:
        self._wait_for(0)
        return [x.result() for x in self._tasks]

    def _wait_for(self, most_running: int) -> None:
        while len(self._running) > most_running:
            for task in wait(self._running, return_when=FIRST_COMPLETED).done:
                self._bar.update(self._running.pop(task))
                task.result()  # the first error ends it all

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(wait=not any(error))  # Ctrl-C does not wait for a large layer
        self._bar.close()
