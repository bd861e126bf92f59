"""The files of a checkpoint, ours and others'. docs/checkpoint-format.md specifies ours."""
