"""A conversion in; a folder that C++ or an inference server can use, out."""
