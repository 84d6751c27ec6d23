"""Warm restarts. A rank notes its imports, and a spare process of the same command does them ahead.

| file | job |
| start | Is called by `sitecustomize` |
| notes | What a rank leaves for its spare |
| watch | Sees each import of a library by the script, and notes it with its circumstances |
| ahead | In the spare: does the noted imports, and then hides them |
| held | One of those, which is handed over when the script asks for it in the same circumstances |
| spare | The spare's life, up to where Python runs the script |
"""

FOLDER_VARIABLE = "MNIST_SPARE_FOLDER"
"""Asks the rank's first Python process to keep its notes there."""
LINK_VARIABLE = "MNIST_SPARE_LINK"
"""Makes that process a spare. It holds a socket's descriptor, and blanks as room for longer values."""
IMPORTING_NAME, READY_NAME = "mnist-imports", "mnist-spare"
"""A spare's, for ps and top."""
ROUND_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
    *("MNIST_RANK_CHANNEL", "MNIST_TRACKER_KEYS", "MNIST_UNDO"),
)
"""Those that a spare learns only when it becomes a rank."""
