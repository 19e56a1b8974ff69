"""Says what a compilation did, and why.

parts        a record of each kernel and library call: its name, source lines and operands
text         those records as a short report, and in the log
causes       why a jitted function was traced again
watch        how a call finds out that `explain`, `profile` or `check` is watching it
"""
