"""The entry points: Lightning's strategies, Fabric and `offload`. Each drives a `Session`."""
