"""A model, its ranges and a compiled form of it in; an `Accuracy` or a mismatch out.

This package chooses inputs, runs the original and compares. What a mismatch means is for
`pipeline`.
"""
