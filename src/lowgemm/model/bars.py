"""The progress bar that all of lowgemm shows."""

import threading

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    """It leaves the process as it was. By default, tqdm starts a thread and takes a lock from
    `multiprocessing`, which starts a helper process and settles the start method."""

    monitor_interval = 0


Bar.set_lock(threading.RLock())
