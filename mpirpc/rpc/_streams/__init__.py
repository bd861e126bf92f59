"""Generators that run on one worker and are read on another."""
