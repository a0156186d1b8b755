"""The file format of saved models and streams."""
