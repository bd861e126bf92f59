"""What calls record for distributed autograd. The backward pass itself is in `mpirpc.autograd`."""
