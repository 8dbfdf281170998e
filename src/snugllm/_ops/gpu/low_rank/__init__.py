"""The two thin products of LoRA, for rows that each have an adapter of their own.

A row is masked out of all adapters but its own. So nothing is sorted or grouped, and one launch serves any
mix. The weights of a place that no row wants are not read. A row's place is settled before the pass begins,
so weights are loaded before `await_inputs`, as usual.
"""
