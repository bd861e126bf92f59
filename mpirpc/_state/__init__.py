"""What checkpoints and live weights share. Nothing here opens a file or imports RPC.

A *state* is a nest of modules, optimizers, tensors and plain values. Each rank that holds part of
one is a *participant*, and the first is the *leader*. An operation is a few *phases*, which the
leader has every participant run (`participants`).

To save or publish a state, each participant flattens its share (`snapshot`), and the leader decides
which rank supplies which box of each tensor (`planning`, `plan`).

To load or pull a state, each participant compares its share with the saved tree (`match`), the
leader judges what does not match (`mismatch`), and each participant reads the boxes that it wants
(`source`).
"""
