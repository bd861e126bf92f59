"""Moves bytes between the ranks of a team.

    RPC                        channel.py, with outbox.py and large_message.py
    the backend's collectives  collectives.py, with agreement.py and rounds.py
    its sends and receives     p2p.py, with labels.py
    resharding                 exchange.py

Large RPC messages, resharding and the backend's large sends from a GPU travel as flows. `flows.py`
opens one, which is of the kind in `bulk.py` or in `staged.py`. `routes.py` picks the path of a
GPU's bytes, and `failures.py` tells the other ranks when one gives up.
"""
