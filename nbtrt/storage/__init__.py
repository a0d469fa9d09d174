"""Saved modules, exported folders and the cache."""
