"""Finds out what a step is made of, by runs that change nothing."""
