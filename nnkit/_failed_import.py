"""Lets `python -m nnkit` report an import that fails, as with a wrong NNKIT_BACKEND or a broken torch_npu.

Python imports the package before it runs `__main__`, so the package imports this first. In any other program it
does nothing.
"""

import sys

# While Python looks for the module of -m, argv starts with "-m" in the place that orig_argv gives to its name.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("nnkit", "-mnnkit"):
    from nnkit._diagnose.text import one_line, say, show_installation

    def _report(kind: type[BaseException], error: BaseException, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            sys.exit(130)
        show_installation()
        say(f"python -m nnkit: `import nnkit` fails: {one_line(error)}", file=sys.stderr)
        sys.exit(2)

    sys.excepthook = _report
