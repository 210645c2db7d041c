"""One module a command, each with `add_arguments(parser)` and `run(args)`.

`run` returns an exit status, or None if all went well.
"""
