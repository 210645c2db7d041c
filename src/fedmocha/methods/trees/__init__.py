"""Personal boosted trees: devices grow trees for the fleet, and each has its own values in them."""
