"""The compiler: traces tinygrad code to a per-sample IR, schedules it, and lowers it to kernel UOps."""
