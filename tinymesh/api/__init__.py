"""The few functions and classes that join tables and tasks to the shell."""
