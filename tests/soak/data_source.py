"""The text of a drawn script's data: `@name` is a variable that a class would keep in `self`."""

from textwrap import indent

_NOISE = {
    "none": "",
    "torch": " + 0.1 * torch.randn(6)",
    "random": " + random.uniform(-0.1, 0.1)",
    "numpy": " + float(np.random.normal(0, 0.1))",
    "own generator": " + float({rng}.normal(0, 0.1))",
}

_SAMPLES = """
class Samples({base}):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels
{attributes}
    def __getitem__(self, index):
        return self.inputs[index]{noise}, self.labels[index]
"""

_LENGTH = """
def __len__(self):
    return len(self.labels)
"""

_SHARE = """
def share(self):
    info = get_worker_info()
    worker, workers = (info.id, info.num_workers) if info else (0, 1)
    return [index for index in range(len(self.labels)) if index // BATCH % workers == worker]
"""

# For each kind of stream, its attributes and its methods.
_STREAMS = {
    "shuffle buffer": (
        [],
        """
def __iter__(self):
    buffer = []
    for index in self.share():
        buffer.append(self[index])
        if len(buffer) > 5:
            yield buffer.pop(random.randrange(len(buffer)))
    random.shuffle(buffer)
    yield from buffer
""",
    ),
    "own epoch": (
        ["self.epoch = 0"],
        """
def __iter__(self):
    self.epoch += 1
    order = self.share()
    random.Random(self.epoch).shuffle(order)
    for index in order:
        yield self[index]
""",
    ),
    "whole state": (
        ["self.position, self.buffer, self.chance = 0, [], random.Random(RANK)"],
        """
def __iter__(self):
    share = self.share()
    while self.buffer or self.position < len(share):
        while len(self.buffer) < 5 and self.position < len(share):
            self.buffer.append(share[self.position])
            self.position += 1
        yield self[self.buffer.pop(self.chance.randrange(len(self.buffer)))]
    self.position = 0

def state_dict(self):
    return copy.deepcopy({name: each for name, each in vars(self).items() if not torch.is_tensor(each)})

def load_state_dict(self, state):
    vars(self).update(copy.deepcopy(state))
""",
    ),
    "state without buffer": (
        ["self.position, self.epoch = 0, 0"],
        """
def __iter__(self):
    buffer, chance = [], random.Random(self.epoch)
    for index in self.share()[self.position :]:
        self.position += 1
        buffer.append(self[index])
        if len(buffer) > 5:
            yield buffer.pop(chance.randrange(len(buffer)))
    yield from buffer
    self.position, self.epoch = 0, self.epoch + 1

def state_dict(self):
    return {"position": self.position, "epoch": self.epoch}

def load_state_dict(self, state):
    self.position, self.epoch = state["position"], state["epoch"]
""",
    ),
}

_SAMPLER_CLASSES = {
    "in place": """
class Buckets(Sampler):
    def __init__(self, size):
        self.buckets = [list(range(start, size, 2)) for start in range(2)]

    def __len__(self):
        return sum(map(len, self.buckets))

    def __iter__(self):
        for bucket in self.buckets:
            random.shuffle(bucket)
        random.shuffle(self.buckets)
        return iter([index for bucket in self.buckets for index in bucket])
""",
    "lazy": """
class Draws(Sampler):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        for _ in range(self.size):
            yield random.randrange(self.size)
""",
}

_SAMPLER_ARGUMENTS = {
    "distributed": "sampler=DistributedSampler(@dataset, WORLD, RANK)",
    "shuffle": "shuffle=True",
    "own generator": "shuffle=True, generator=torch.Generator().manual_seed(RANK)",
    "weighted": "sampler=WeightedRandomSampler(1.0 + @dataset.labels, len(@dataset))",
    "in place": "sampler=Buckets(len(@dataset))",
    "lazy": "sampler=Draws(len(@dataset))",
}

_SEED_WORKER = """
def seed_worker(worker):
    random.seed(100 * RANK + worker)
    np.random.seed(100 * RANK + worker)
"""


def definitions(parts):
    if parts.loader == "list":
        return []
    own_generator = parts.transform == "own generator"
    attributes, methods = _STREAMS.get(parts.loader, ([], None))
    attributes = attributes + ["self.rng = np.random.default_rng(RANK)"] * own_generator
    samples = _SAMPLES.format(
        base="IterableDataset" if methods else "Dataset",
        attributes="".join(f"        {line}\n" for line in attributes),
        noise=_NOISE[parts.transform].format(rng="self.rng"),
    )
    found = [samples + indent(_SHARE + methods if methods else _LENGTH, "    ")]
    if parts.sampler in _SAMPLER_CLASSES:
        found.append(_SAMPLER_CLASSES[parts.sampler])
    if parts.worker_init_fn:
        reseed = "    get_worker_info().dataset.rng = np.random.default_rng([RANK, worker])\n"
        found.append(_SEED_WORKER + reseed * own_generator)
    return found


def setup(parts):
    own = "INPUTS, LABELS" if parts.sampler == "distributed" else "INPUTS[RANK::WORLD], LABELS[RANK::WORLD]"
    if parts.loader == "list":
        generator = ["@rng = np.random.default_rng(RANK)"] * (parts.transform == "own generator")
        return [f"@loader = list(zip(*(each.split(BATCH) for each in ({own}))))", *generator]
    arguments = ["@dataset", "batch_size=BATCH"]
    arguments += [_SAMPLER_ARGUMENTS[parts.sampler]] if parts.sampler else []
    arguments += [f"num_workers={parts.workers}"] * bool(parts.workers)
    arguments += ["persistent_workers=True"] * bool(parts.persistent)
    arguments += ["worker_init_fn=seed_worker"] * bool(parts.worker_init_fn)
    return [f"@dataset = Samples({own})", f"@loader = DataLoader({', '.join(arguments)})"]


def in_step(parts):
    """A list has no data set, so its transform is in the loop."""
    noise = _NOISE[parts.transform].format(rng="@rng")
    return [f"x = x{noise}"] if parts.loader == "list" and noise else []
