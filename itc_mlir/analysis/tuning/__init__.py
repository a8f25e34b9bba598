"""The search for the fastest recipe that meets a target of accuracy.

`entry` checks the arguments and runs the `search`, which climbs a `ladder` of changes towards a
`goal`. It has `workers` measure each candidate on a `bench`, and keeps the results in a `history`.
"""
