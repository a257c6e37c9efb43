"""The parts of `fit.py`. A contender's process imports only its own library's."""
