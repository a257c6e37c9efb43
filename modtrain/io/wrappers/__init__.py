"""Iterators around other sources of batches."""
