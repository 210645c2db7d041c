"""A device's rows where they come from files, which may grow, be corrected and be rotated."""
