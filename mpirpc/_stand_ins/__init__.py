"""Stand-ins: tensors with no data here, whose operations run on the worker that has the data.

tensor.py      `RemoteTensor`, with `.grad`, `.data` and the rest of a parameter's attributes
operations.py  decides where an operator runs, and what comes back
batches.py     sends operations: at once, or in one message for each owner at the end of a step
owner.py       runs them there
gradients.py   keeps a stand-in's `.grad` in line with the real parameter's
optimizers.py  makes a plain optimizer's step one batch
copies.py      remembers what `from_module` has sent, so that a broken tie is an error
checkpoints.py lets each owner save and load its part of such an optimizer
"""
