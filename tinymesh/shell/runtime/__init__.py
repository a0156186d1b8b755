"""Devices, the toolchain, kernel launchers and thread pools."""
