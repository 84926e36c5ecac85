"""Lets threadpoolctl, and so scikit-learn and its like, see and limit lowgemm's threads."""

import threadpoolctl

import lowgemm


class Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "lowgemm"
    # threadpoolctl finds controllers by a loaded library. We have none, so we name NumPy's.
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return lowgemm.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        lowgemm.set_num_threads(num_threads)

    def get_version(self) -> str:
        return lowgemm.__version__


threadpoolctl.register(Controller)
