"""All that a loop keeps of its script, other than its loader."""

import functools
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mnist_runtime.errors import cannot_save, refused
from mnist_runtime.saving import deepspeed_engine, names, pickling, stateful
from mnist_runtime.saving.files import StateReader, StateWriter
from mnist_runtime.saving.plain import Changes, Objects
from mnist_runtime.saving.walk import WITH_STATE_DICT, Kind

_PLAIN = "<plain>"  # the section of all that has no state_dict
_GROUPS = "<groups>"  # after an optimizer's path, for the parameters of its groups


class ScriptState:
    def __init__(
        self,
        package: str,
        frames: list[FrameType],
        asked: Mapping[str, Any],
        held: Mapping[str, names.Held],
        loader: Any,
        say: Callable[[str], None],
    ) -> None:
        self._frames, self._say = frames, say
        self._asked = [str(name) for name, value in asked.items() if value is not None]
        self._outer = self.objects = Objects(package)
        names.add_state(self.objects, asked, frames, loader)
        self.objects.changes()  # so that what cannot be saved is refused now
        for path, value in self.objects.of_kind(Kind.STATEFUL).items():
            if problem := pickling.obstacle(value.state_dict(), self._refer):
                raise cannot_save(path, problem)
        names.add_held(self.objects, held)
        names.add_names(self.objects, frames)
        self.kept = self._choose()
        """The modules, the optimizers, and whatever else has a state_dict, by their paths."""
        self._first_sizes = self._group_sizes()
        self._sizes_at_top = self._first_sizes
        self._lists: list[list[Any]] | None = None
        """Those restored at an epoch's top. By the next restore the script may have one in hand, as in
        `history["loss"].append(train(steps))`."""

    def titles(self) -> list[str]:
        nodes = self.objects.nodes
        generators = [path for path in self.objects.of_kind(Kind.GENERATOR) if not nodes[path].found.in_data]
        shown = [path for path, value in self.kept.items() if not _is_bare_layer(value)]
        return list(dict.fromkeys([*self._asked, *shown, *generators]))

    def begin_epoch(self) -> None:
        self._sizes_at_top = self._group_sizes()

    def enter(self, frames: list[FrameType]) -> None:
        """Adds the names of a function that was called to run one epoch, in place of the last one's."""
        inner = [frame for frame in frames if frame not in self._frames]
        if inner or self.objects is not self._outer:
            self.objects = self._outer.extended()
            names.add_names(self.objects, inner)
            self.kept = self._choose()

    def leave(self) -> None:
        if self.objects is not self._outer:
            self.objects = self._outer
            self.kept = self._choose()

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {path: value for path, value in self.kept.items() if isinstance(value, nn.Module)}

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {path: value for path, value in self.kept.items() if isinstance(value, Optimizer)}

    @property
    def wrappers(self) -> list[Any]:
        modules = self.objects.of_kind(Kind.MODULE).values()
        return [each for each in modules if isinstance(each, DistributedDataParallel)]

    def _choose(self) -> dict[str, Any]:
        """Without what is a part of something else that is kept."""
        found = {
            path: stateful.unwrapped(value) for path, value in self.objects.of_kind(*WITH_STATE_DICT).items()
        }
        inside: set[int] = set()
        for value in found.values():
            if isinstance(value, nn.Module):
                inside.update(id(stateful.unwrapped(each)) for each in value.children())
            if deepspeed_engine.is_engine(value):
                inside.update(map(id, deepspeed_engine.parts_of(value)))
        chosen = {id(value): path for path, value in reversed(found.items()) if id(value) not in inside}
        return {path: value for path, value in found.items() if chosen.get(id(value)) == path}

    def has_gradients(self) -> bool:
        """Whether gradients may be waiting for an optimizer. FSDP and DeepSpeed keep theirs out of sight."""
        parameters = (each for own in self.optimizers.values() for each in stateful.parameters_of(own))
        has_engine = any(map(deepspeed_engine.is_engine, self.kept.values()))
        return has_engine or any(each.grad is not None or pickling.is_sharded(each) for each in parameters)

    def weights(self, stepped: list[Optimizer]) -> dict[str, list[Tensor]]:
        """For notes. They include what an optimizer changes and is not kept, which is a usual fault."""
        found = {path: [*each.parameters(), *each.buffers()] for path, each in self.modules.items()}
        known = {id(each) for own in found.values() for each in own}
        if not any(map(deepspeed_engine.is_engine, self.kept.values())):
            moved = (each for own in stepped for each in stateful.parameters_of(own))
            found["an optimizer"] = [each for each in moved if id(each) not in known]
        return found

    def _group_sizes(self) -> dict[str, list[int]]:
        return {path: _sizes(each) for path, each in self.optimizers.items()}

    def _refer(self, value: object) -> tuple[Any, ...] | None:
        """Within a state_dict all is stored as torch.save would, but for a link to something kept."""
        place = self.objects.refer(value)
        node = place and place[1] is None and self.objects.get(place[0])
        return place if node and node.found.kind in WITH_STATE_DICT else None

    # Saving

    def save(self, writer: StateWriter, stepped: list[Optimizer]) -> dict[str, Any]:
        """Returns a record for `restore`. Gradients may yet be used, but for the last that `stepped`."""
        changes = self.objects.changes()
        for name, problem in changes.problems.items():
            self._say(
                f"steps() leaves out {name}, which cannot be saved ({problem}): make it before the loop"
            )
        spent = {id(each) for own in stepped[-1:] for each in stateful.parameters_of(own)}
        groups = [
            (path + _GROUPS, [list(group["params"]) for group in each.param_groups])
            for path, each in self.optimizers.items()
            if _sizes(each) != self._first_sizes.get(path, _sizes(each))
        ]
        writer.add(_PLAIN, [*changes.entries, *groups], self.objects.refer)
        parameters = [each for module in self.modules.values() for each in module.parameters()]
        held = set(map(id, parameters))
        optimized = {id(each) for own in self.optimizers.values() for each in stateful.parameters_of(own)}
        frozen = (each for each in parameters if not each.requires_grad or id(each) not in optimized)
        writer.mark(replicas=self._replicas(), frozen=frozen)
        kinds = {}
        for path, value in self.kept.items():
            try:
                writer.add(path, [_state_of(value, held, optimized, spent)], self._refer)
                kinds[path] = isinstance(value, nn.Module | Optimizer)
            except Exception as error:
                if isinstance(value, nn.Module | Optimizer) or path in self._asked:
                    raise
                self._say(f"steps() leaves out {path}, whose state cannot be saved ({error})")
        return {
            "kept": kinds,
            "asked": self._asked,
            "left_out": changes.left_out,
            "at_top": self._sizes_at_top,
        }

    def _replicas(self) -> list[Any]:
        """The parameters that DDP or DeepSpeed keeps the same on all ranks, and their optimizers' state."""
        models = [*self.wrappers, *filter(deepspeed_engine.is_engine, self.kept.values())]
        parameters = [each for model in models for each in model.parameters()]
        known = set(map(id, parameters))
        states = (item for each in self.optimizers.values() for item in getattr(each, "state", {}).items())
        own = (state for key, state in states if id(key) in known and isinstance(state, dict))
        return [*parameters, *(each for state in own for each in state.values())]

    # Restoring

    def restore(
        self, reader: StateReader, *, is_own: bool, resized: bool, at_top: bool
    ) -> Callable[[], None]:
        """Returns a function that puts back the plain state once more.

        `at_top` means that the script is about to run the top of an epoch again, which may add groups of
        parameters. A new rank, whose state `is_own` is not, keeps its own random generators.
        """
        record = reader.record["state"]
        reader.live = self._live_tensors()
        lists = [] if at_top else self._lists
        changes = Changes(reader.load(_PLAIN, self.objects.resolve, lists=lists), record["left_out"])
        self._lists = lists if at_top else None
        if resized:
            of_data = {path: None for path, node in self.objects.nodes.items() if node.found.in_data}
            changes.left_out = changes.left_out | of_data

        apply = functools.partial(self.objects.apply, changes, with_generators=is_own)
        apply()
        saved = {id(self.find(path)): path for path in record["kept"]}
        if not at_top:
            self.require_match(record["kept"], record["asked"])
        for value in sorted(self.kept.values(), key=lambda each: not isinstance(each, nn.Module)):
            if (path := saved.get(id(value))) is None:
                continue
            if isinstance(value, Optimizer):
                groups = next((content for own, content in changes.entries if own == path + _GROUPS), None)
                most = len(record["at_top"].get(path, ())) if at_top else None
                if groups and not _add_groups(value, groups, most):
                    continue
            _load(value, self._read(reader, path, value, resized), resized=resized)
        apply(in_stateful=True)
        self._sizes_at_top = record["at_top"]

        def apply_again() -> None:
            apply()
            apply(in_stateful=True)

        return apply_again

    def find(self, path: str) -> Any:
        node = self.objects.get(path)
        return node and stateful.unwrapped(node.found.value)

    def require_match(self, saved: Mapping[str, bool], asked: list[str]) -> None:
        """Refuses to train on without weights that the checkpoint has. `saved` says what has any."""
        gone = [path for path in saved if self.find(path) is None]
        known = {id(self.find(path)) for path in saved}
        new = [path for path, each in self.kept.items() if id(each) not in known and not _is_bare_layer(each)]
        renamed = any(isinstance(self.kept[path], nn.Module | Optimizer) for path in new)
        if missed := [path for path in gone if path in asked or (saved[path] and renamed)]:
            raise refused(f"holds {', '.join(missed)}, which the script does not have under that name")
        if gone:
            self._say(f"the checkpoint holds {', '.join(gone)}, which the script no longer has")
        if new:
            self._say(f"the checkpoint does not hold {', '.join(new)}, which the script therefore makes anew")

    def _read(self, reader: StateReader, path: str, value: Any, resized: bool) -> Any:
        if not (loaded := reader.load(path, self.objects.resolve)):
            raise ValueError(f"{path} refers to something that is gone")
        if resized and isinstance(value, Optimizer) and stateful.is_partitioned(value):
            for rank in range(reader.record["world_size"]):
                theirs = reader.load(path, self.objects.resolve, rank)[0]
                loaded[0]["state"]["state"] |= theirs["state"]["state"]
        return loaded[0]

    def _live_tensors(self) -> list[Tensor]:
        found = (node.found.value for node in self.objects.nodes.values())
        own = (each for module in self.modules.values() for each in module.parameters())
        return [*own, *(each for each in found if issubclass(type(each), Tensor))]


def _is_bare_layer(value: Any) -> bool:
    """A module with no tensors, such as a loss or a transform."""
    return isinstance(value, nn.Module) and not any(True for _ in (*value.parameters(), *value.buffers()))


def _sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in getattr(optimizer, "param_groups", ())]


def _add_groups(optimizer: Optimizer, groups: list[list[Tensor]], most: int | None) -> bool:
    """Gives it the parameters that it had, in at most so many groups. Returns whether it has them all."""
    for at, parameters in enumerate(groups[:most]):
        if at >= len(optimizer.param_groups):
            optimizer.add_param_group({"params": parameters})
        else:
            optimizer.param_groups[at]["params"][:] = parameters
    return len(optimizer.param_groups) == len(groups)


def _state_of(value: Any, held: set[int], optimized: set[int], spent: set[int]) -> Any:
    if deepspeed_engine.is_engine(value):
        return deepspeed_engine.save(value)
    if isinstance(value, nn.Module):
        return stateful.save_module(value) | {"gradients": stateful.save_other_gradients(value, optimized)}
    if isinstance(value, Optimizer):
        return stateful.save_optimizer(value, held, spent)
    return value.state_dict()


def _load(value: Any, saved: Any, *, resized: bool) -> None:
    if deepspeed_engine.is_engine(value):
        deepspeed_engine.load(value, saved, resized=resized)
    elif isinstance(value, nn.Module):
        stateful.load_module(value, saved)
        stateful.load_other_gradients(value, {} if resized else saved["gradients"])
    elif isinstance(value, Optimizer):
        if resized and stateful.is_flattened(value):
            raise ValueError("FullyShardedDataParallel needs the number of ranks that saved it")
        stateful.load_optimizer(value, saved, with_gradients=not resized)
    else:
        value.load_state_dict(saved)
