"""What runs inside a user's job and beside it, under `ckptbench record` and `ckptbench drill`.

The job's Python imports a copy of this package as `ckptbench_probe`. So it uses only the standard
library of Python 3.8, and relative imports. It watches, and decides nothing.

In the job's process it starts no thread, keeps no file open, and never opens a checkpoint. That
work belongs to the observer, a process of its own.
"""
