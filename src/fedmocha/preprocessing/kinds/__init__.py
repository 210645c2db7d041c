"""One module for each kind of column: how it is recognised, agreed and made into inputs."""
