"""A fleet of throttled Docker containers, one a device."""
