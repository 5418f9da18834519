"""Exact batch norm at the same cost for any depth: a window runs level by level.

`program` reads the network as a list of calls, and `cutting` cuts that list at its
batch norm calls. A `traversal` takes a window through the segments, with the compiled
functions of `passes`. Meanwhile its tensors wait in a `store`, laid out by `space`.
"""
