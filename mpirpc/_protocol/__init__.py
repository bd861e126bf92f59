"""The rules of mpirpc's protocols, as plain objects with no threads, torch, MPI or clock.

That lets the tests drive them through any order of events. Nothing here has a lock: the code that
uses an object guards it, sends the messages that it asks for, and tells it the time.
"""
