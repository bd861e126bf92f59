"""Models from transformers, with their blocks on other workers.

_loading.py    `from_pretrained`
_placement.py  decides which block goes where
_block.py      the RemoteModule that takes a block's place
_cache.py      leaves each block's part of a KV cache on its owner
_saving.py     `save_pretrained`, one block at a time
_libraries.py  what this package changes in transformers, accelerate and PEFT
"""

from mpirpc.huggingface import _libraries
from mpirpc.huggingface._loading import from_pretrained

__all__ = ["from_pretrained"]

_libraries.adapt()
