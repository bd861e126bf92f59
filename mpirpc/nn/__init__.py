"""Modules that live on other workers, and are used like local ones."""

from mpirpc._stand_ins.tensor import RemoteTensor
from mpirpc.nn._embedding import RemoteEmbedding, RemoteEmbeddingBag
from mpirpc.nn._module import RemoteModule

__all__ = ["RemoteEmbedding", "RemoteEmbeddingBag", "RemoteModule", "RemoteTensor"]
