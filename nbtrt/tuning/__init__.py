"""A model and its real calls in; the best of several builds, and a record of each, out."""
