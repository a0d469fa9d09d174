"""NVIDIA's parser and builder, and the machine that they build for."""
