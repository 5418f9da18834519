"""Skips the padding of a window's sequences.

A window's sum doesn't depend on the order of its samples. So they are sorted by length,
and each micro-batch is cut to little more than its longest. That is right only for a
model that ignores its padding, which is checked before anything is cut.
"""
