"""A state as boxes of tensors, and who moves which. Nothing here opens a file or imports RPC.

To give a state out, each participant flattens its share (`snapshot`) and the leader decides who
supplies what (`plan`). To take one in, each compares its share with a saved tree (`match`) and
reads the boxes that it wants (`source`). `steps` runs the leader's steps on every participant.
"""
