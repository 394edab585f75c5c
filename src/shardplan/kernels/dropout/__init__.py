"""Random masks that depend on a key and on each entry's global position alone."""
