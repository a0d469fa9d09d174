"""A module and an example call become a graph."""
