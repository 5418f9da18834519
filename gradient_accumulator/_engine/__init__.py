"""Turns a window of micro-batches into the large batch's gradient. Start at `run`."""
