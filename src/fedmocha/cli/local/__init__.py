"""A whole fleet on one machine: a coordinator here, and its agents packed into workers."""
