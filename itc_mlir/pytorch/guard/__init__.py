"""Decides whether a compiled form of a model still holds. When in doubt it misses.

`fingerprint` walks all that the model's code can read, and hashes it: attributes, `weights`, and by
way of `python_code` its functions and their globals. That digest names a form, in memory and on
disk. The walk leaves a `tripwire` on what it has read, so a call that finds nothing touched need
not walk again. `words` makes that check a matter of microseconds.
"""
