"""The entry points: Lightning's strategies, Fabric, `offload` and `teraio run`. Each drives a `Session`."""
