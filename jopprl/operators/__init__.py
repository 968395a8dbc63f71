"""Bellman operators: maps from the values of next states to the future value of each state-action pair.

Each operator implements `mdp.bellman_operator.BellmanOperator`, on arrays in the layout of `mdp.layout`.

| Module               | Future value of a pair                                                          |
|----------------------|---------------------------------------------------------------------------------|
| `l1_ball`            | The maximum expectation over an L1 ball. `l1_ball_dense` handles long rows.     |
| `bernstein`          | Upper bounds that depend on the empirical variance.                             |
| `posterior_mean`     | The expectation under a Dirichlet posterior mean, or the best of a few samples. |
| `posterior_sampling` | The expectation under one sample from a Dirichlet posterior.                    |

`induction` applies an operator at each step, `backup` wraps one for agents, and `ordering` has the kernels that
depend on the order of the values.
"""
