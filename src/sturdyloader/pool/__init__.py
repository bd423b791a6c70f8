"""The trainer's side of a set of workers. Front ends use `runtime` and `pool`.

`dispatcher` owns the state, `supervisor` and `hangs` decide, and `loop` is the thread behind them.
It imports `contract` and below. Of `worker`, only `start_method` names the main function.
"""
