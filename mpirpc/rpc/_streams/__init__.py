"""Streams: generators that run on one worker, and whose items are read on another.

A stream is a call whose answer is preceded by any number of ITEM messages.

    consumer                         producer
       | ---- CALL ------------------> |   starts the generator
       | <--- ITEM, ITEM, ... -------- |   at most `ahead` that have not been read
       | ---- TAKEN -----------------> |   after every half of `ahead`
       | ---- CANCEL ----------------> |   only if the stream is closed early
       | <--- RESULT or FAILURE ------ |   the end
"""
