"""Ratings that outgrow memory, or one machine, read into a `Log` whose matrix is a `ShardedMatrix` (docs/scale.md).

`files` and `sharding` have the steps that both share. `out_of_core` runs them on `spill` files, within a `budget`;
`cluster` runs them as Dask tasks on a `connection`, and sweeps through a `worker_pool` of `relay` actors. If the
client sees only `sampled` users, the workers write all of them into a `folder`.
"""
