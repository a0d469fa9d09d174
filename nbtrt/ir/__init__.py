"""The forms that a model takes on its way, and the decisions about it.

A `Graph` of ATen ops, an `Assignment` for them, and an `EngineSpec` around an `OnnxGraph`.
"""
