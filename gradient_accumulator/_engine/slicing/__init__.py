"""Runs a step once on the whole window, and only its networks in micro-batches.

Start at `slicer`. It finds the largest pieces that treat each sample alone, by asking
the probe, and has `sliced_call` run each of them.
"""
