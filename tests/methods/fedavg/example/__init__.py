"""FedAvg: each device takes a few gradient steps from one shared model, and those are averaged."""
