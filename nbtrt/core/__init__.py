"""What every layer shares: errors, options, calls, the report, the cache, and torch's private APIs.

Nothing here knows of graphs or of TensorRT.
"""
