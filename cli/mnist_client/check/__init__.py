"""The check of a node pool: request → pool → rounds (manifest, blame) → verdict."""
