"""Values as the parts of a message, and back."""
