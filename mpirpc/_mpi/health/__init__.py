"""Which ranks are alive, and what each is doing."""
