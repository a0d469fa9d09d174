"""A call in; its result out.

A `Dispatcher` finds the `CompiledModel` whose `InputGuard` takes the call, and runs its
executable: a `Program` of engines and torch ops, or a `HybridModule`, which keeps the model's
Python.
"""
