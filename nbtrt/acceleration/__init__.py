"""Any object and a function that uses it in; an `Acceleration` of that object out.

`watching` records the real calls, `forms` sorts them into those that can share a trace, `sites`
converts each place, and `whole_run` checks and reports on them together. `accelerator` does it all.
"""
