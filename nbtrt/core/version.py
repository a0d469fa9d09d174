"""The versions of nbtrt and of the torch that it is tested on, where every layer can read them."""

__version__ = "0.1.0"
NEWEST_TORCH = "2.14.1"  # setup.cfg admits no later minor release
