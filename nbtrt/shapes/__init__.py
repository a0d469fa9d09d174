"""Shape specs in; a `ShapeSpace` out: named axes, and their ranges in each profile.

Also sizes as expressions with their bounds, and inputs derived from an example.
"""
