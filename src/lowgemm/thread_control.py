"""Lets threadpoolctl, and so scikit-learn and its like, see and limit lowgemm's threads."""

from typing import Any

import threadpoolctl


class Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "lowgemm"
    # threadpoolctl finds controllers by a loaded library. We have none, so we name NumPy's.
    filename_prefixes = ("_multiarray_umath",)

    package: Any  # `lowgemm`, whose functions load the engine at their first use

    def get_num_threads(self) -> int:
        return int(self.package.get_num_threads())

    def set_num_threads(self, num_threads: int) -> None:
        self.package.set_num_threads(num_threads)

    def get_version(self) -> str:
        return str(self.package.__version__)


def register(package: Any) -> None:
    Controller.package = package
    threadpoolctl.register(Controller)
