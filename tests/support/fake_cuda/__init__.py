"""The real CUDA build of torch, on libraries that compute nothing.

That shows dispatch, shapes, strides, allocations, host syncs and NCCL's calls. It shows no value and no time.
"""
