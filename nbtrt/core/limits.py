"""Limits on what nbtrt accepts. The docs state each beside its feature."""

MAX_RANK = 8  # TensorRT's own limit
MAX_AXIS_SIZE = 2**31 - 1
MAX_PROFILES = 32
MAX_SPEC_LENGTH = 4096
MAX_NESTING = 32
MAX_FILE_MEMBERS = 20_000
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_CALIBRATION_BATCHES = 512  # of more, an even sample is kept
MAX_STREAM_ITEMS = 10_000  # of data with no length, which may never end
SAMPLED_CALLS = 64  # of a recording, whose tensors are kept
MAX_SHAPE_TENSOR = 64  # elements in a tensor from which TensorRT computes shapes
MAX_KEPT_SAMPLES = 64  # in a saved file
HEADROOM = 2  # an engine's range over the sizes seen, for a size that depends on data
DECODING_BYTES = 2**29  # that one call may take at the lengths to which a decoder is widened
DECODING_TOKENS = 2048  # the most that it is widened to, if the model states no limit
