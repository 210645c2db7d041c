"""What a job does, stage by stage: the baselines, the search, and when each stops."""
