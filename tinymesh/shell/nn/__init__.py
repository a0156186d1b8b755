"""The built-in cells, pool, head, losses and duration families. They are plain tinygrad, exactly as custom ones are."""
