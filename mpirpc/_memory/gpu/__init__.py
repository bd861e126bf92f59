"""Streams and memory of a GPU, or of any accelerator whose streams torch drives as CUDA's."""
