"""Words from a shell in; text or JSON, files, and an exit code out."""
