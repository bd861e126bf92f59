"""The two sides of a call, and the endpoint that both send through."""
