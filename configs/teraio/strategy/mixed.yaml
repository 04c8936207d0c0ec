# Idle tensors go to most of the free host RAM, and then to the SSD. On a GPU, that is the default.
defaults:
  - schema
  - _self_

host_memory: 80%
