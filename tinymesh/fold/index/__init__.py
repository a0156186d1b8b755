"""The vectorized fold: columnar tables, and indices of what each query reads."""
