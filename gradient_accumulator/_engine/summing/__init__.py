"""Adds up the gradients of a window's micro-batches, on any route but slice."""
