"""Prints what `saving/variables.py`, whose path it is given, makes of loops. It needs no package."""

import importlib.util
import json
import sys

spec = importlib.util.spec_from_file_location("mnist_runtime.saving.variables", sys.argv[1])
variables = importlib.util.module_from_spec(spec)
spec.loader.exec_module(variables)
found = {}


def look(key, **values):
    """Yields once, after it has noted the usage of the calling loop and given its variables `values`."""
    scope = variables.scopes_of([sys._getframe(1)])[0]
    found[key] = {
        name: sorted(each & scope.values().keys()) for name, each in scope.usage()._asdict().items()
    }
    scope.assign(values)
    yield 0


def plain_loop():
    before, carried, fresh, after, in_branch = 1, 0, 0, 0, 0
    rate = before
    for step in look("plain", carried=10, after=20):
        fresh = step
        carried, other = carried + fresh, rate
        if other > 5:
            in_branch = 1
        fresh = in_branch
    return carried, after


def guarded_loop():
    tries, scale, shared, cleanup = 0, 2, 0, 0
    try:
        for step in look("guarded", tries=5, shared=7):
            try:
                step = 1 // step
            except ZeroDivisionError:
                tries += 1
            scaled = [each * scale for each in range(2)]
    finally:
        cleanup += 1
    return tries, scaled, (lambda: shared)()


def watched(key):
    frame = variables.looping_frame()
    try:
        yield from range(2)
    except GeneratorExit:
        found[key] = variables.leaves_loop(frame)


def leave(how):
    for _ in watched(how):
        if how == "break":
            break
        if how == "return":
            return how
        raise KeyError(how)
    return None


found["values"] = [plain_loop(), guarded_loop()]
leave("break")
leave("return")
try:
    leave("raise")
except KeyError:
    found["raised"] = True

total, last = 0, 0
for number in look("module", total=3):
    last = number
    total += last
found["total"] = total
print(json.dumps(found))
