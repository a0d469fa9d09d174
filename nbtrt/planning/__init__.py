"""Deciding which ops run in which engine."""
