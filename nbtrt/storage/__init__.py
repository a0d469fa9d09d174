"""A `CompiledModel` in; a file or a folder of plans out, and back again.

Nothing is pickled. docs/file-format.md describes the file.
"""
