"""Leaving the cores to another library's threads."""

import torch


class one_thread:
    """Within `with`, torch keeps to one thread. Its others would spin after each kernel."""

    def __enter__(self) -> None:
        self._before = torch.get_num_threads()
        if self._before > 1:
            torch.set_num_threads(1)

    def __exit__(self, *error: object) -> None:
        if self._before > 1:
            torch.set_num_threads(self._before)
