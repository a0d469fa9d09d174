class OnnxSource: ...


convert_file = None
