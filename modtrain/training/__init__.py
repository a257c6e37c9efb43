"""The loops behind `fit` and `score`, and resuming. They know a protocol, and no module class."""
