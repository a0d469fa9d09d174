"""Comparison of a converted module with its original."""
