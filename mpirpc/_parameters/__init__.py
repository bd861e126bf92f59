"""Changes to the parameters that this rank owns, while others use them."""
