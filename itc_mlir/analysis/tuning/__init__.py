"""The search for the fastest recipe that meets an accuracy target.

`entry` checks the arguments, and `search` chooses the recipes to try. `ladder` ranks the possible
changes, and `goal` scores the accuracy. `workers` run `bench` to compile and time each candidate,
and `history` stores the results.
"""
