"""Shards a model that does not shard itself, so that it trains as it would under DDP.

`fully_shard` needs every rank to run the same modules in the same order, and a parameter to be used only in
its module's forward. Neither can be checked before training, and gradients are silently wrong otherwise. So
this package keeps FSDP2's layout, DTensors split by rows, and issues the collectives itself.
"""
