"""The check of a node pool: request → pool → rounds, each a probe_run → assessment."""
