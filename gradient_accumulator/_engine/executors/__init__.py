"""Runs a window on the route that was chosen, and makes its update.

`summed` takes the routes sum, totals and cache, and `sliced` the route slice. One that
finds its route to be wrong undoes what it has done, and raises `Replan`.
"""
