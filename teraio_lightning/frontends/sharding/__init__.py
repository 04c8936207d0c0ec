"""Sharding with PyTorch's FSDP2, made to train as DDP does or else to stop with an error.

FSDP2 does all the gathering and reducing. `automatic` chooses what to pass to `fully_shard`. The other
modules cover what FSDP2 leaves to its user, and gets silently wrong: `order` checks that the ranks stay in
step, `unit` guards each sharded module with the help of `backward` and `escapes`, `model` completes the
gradients, and `tensor` makes a shard act as the whole tensor outside its module.
"""
