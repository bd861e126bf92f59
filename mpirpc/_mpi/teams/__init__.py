"""Private communicators whose waits have deadlines.

`team.py` has the class. `create.py` has the ways to open a team, and `opening.py` runs them.
`members.py` turns the `comm=` argument of a public function into ranks. `subsets.py` makes a
communicator of only some ranks.
"""
