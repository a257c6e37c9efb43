"""With this folder and the checkout on PYTHONPATH, a process has simulated GPUs from its start."""

from tests.simulated_gpus.runtime import install

install()
