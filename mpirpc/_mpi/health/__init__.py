"""Which ranks are alive, and what each is doing.

`monitor.py` exchanges heartbeats and answers roll calls, driven by `monitor_thread.py`.
`membership.py` is a team's view of its monitor, and `diagnosis.py` turns the answers into text.
`watchdog.py` has a rank watched that no other rank of its host can watch.
"""
