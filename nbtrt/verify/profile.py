LayerError = error_by_module = None
