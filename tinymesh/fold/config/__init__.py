"""Configuration records: schemas, settings, presets and arms."""
