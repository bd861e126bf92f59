"""What calls record for distributed autograd."""
