"""Reads a module's gradients out of a context, on the rank that owns it."""

import mpirpc
from mpirpc import autograd


def gradients_of(context, module):
    held = autograd.get_gradients(context)
    return {name: held.get(value) for name, value in module.local_value().named_parameters()}


def remote_gradients(context, module):
    return mpirpc.rpc_sync(module.owner(), gradients_of, (context, module))
