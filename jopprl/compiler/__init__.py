"""Every use of an unstable JAX or XLA interface: fusion, batch layouts, the jaxpr interpreter and caches.

A simulation is a `vmap` over runs of code that is written for one run. Its arrays are small, so on a CPU the cost
is in dispatching operations and in loops that are not vectorised, and not in arithmetic. This package changes how
that code is compiled, and not what it computes.

A *kernel* is a function of arrays for one run, such as backward induction, that is called through
`batching.run_kernel`. Read the modules in this order:

- `lowering`: the static options that say how to compile for the target device.
- `batching`: the two layouts of a batch of runs (batch-last and sequential), and materialization.
- `fusion`: fused calls, which compile a whole kernel into one native function.
- `interpreter` and `backward_scan`: the same treatment for a user's code, by reinterpreting its jaxpr.
- `fingerprints`: hashes of what a user's code computes, which decide whether a program or a result can be reused.
- `dependencies`: which inputs a function reads.
- `recursions` and `unrolling`: an accelerator's single pass over the horizon, with one kernel for each step.
- `jit`, `programs` and `program_cache`: compiling a program, doing so in the background, and the cache on disk.
- `reductions`, `scans` and `slicing`: loops and array accesses that compile well inside a kernel.
- `in_place_updates`: a workaround for jaxlib 0.11.
"""
