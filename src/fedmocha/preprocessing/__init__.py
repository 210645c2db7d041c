"""From each device's table to the fleet's one design matrix: cleaning, summaries and pooling."""
