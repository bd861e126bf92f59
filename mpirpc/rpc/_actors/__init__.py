"""Actors: objects that each live on a thread of one worker, and take their calls in order."""
