"""Scripts that know nothing of this project, on a laptop and as the operator starts them."""

import json
import signal
import sys

import pytest
import torch

from mnist_client import Client
from mnist_store import open_folder, read_log, read_result
from mnist_store.folder import retry
from mnist_store.work import read_work
from mnist_supervisor.host import process_state
from tests.local.processes import SCRIPTS, TRAIN, Trainers, files_in, script, until

IMPATIENT = {"stallTimeoutSeconds": 5}
SHOW_VARIABLES = """
import json, os, socket, sys
if os.environ["RANK"] == "0":
    socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
path = os.path.join(os.environ["MNIST_OUTPUT_DIR"], os.environ["RANK"])
seen = {**os.environ, "cwd": os.getcwd(), "argv": sys.argv[1:], "torch": "torch" in sys.modules}
json.dump(seen, open(path, "w"))
"""
# Counts its starts in a file beside itself, and then does as it is told.
KEEPS_A_FILE = """
import os, pathlib, signal, sys, time
file = pathlib.Path("deep/er", os.environ["RANK"])
file.parent.mkdir(parents=True, exist_ok=True)
def note(word):
    file.write_text((file.read_text() if file.exists() else "") + word + " ")
def save(*_):
    time.sleep(0.5)
    note("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
note(then := os.environ["THEN"])
if then == "wait":  # rank 0's is too large for one piece
    pathlib.Path("passing" + file.name).write_bytes(b"0123456" * (10**7 if file.name == "0" else 1))
if (then, file.name) == ("crash", "0"):
    assert pathlib.Path("passing0").read_bytes() == b"0123456" * 10**7
print("noted")
if then == "wait":
    time.sleep(1000)
pathlib.Path("passing" + file.name).unlink(missing_ok=True)
if then == "crash":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which the other rank's crash may bring first
    while not pathlib.Path(os.environ["GO"]).exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_ranks_get_torchruns_variables_and_a_port_of_their_own(trainers):
    spec = script("-c", SHOW_VARIABLES, "$HOME; *", workers=2, processesPerWorker=2)
    first, second = trainers.pods(spec, attempt=3)
    result, nothing = first.completes(), second.completes()
    assert (result.format_version, result.steps, result.world_size, result.accuracy, nothing) == (
        2,
        0,
        4,
        None,
        None,
    )
    work = trainers.pod_folder / "work"
    seen = [json.loads((work / str(rank)).read_text()) for rank in range(4)]
    names = (
        "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE TORCHELASTIC_RESTART_COUNT"
    )
    assert ["".join(each[name] for name in names.split()) for each in seen] == [
        "0004223",
        "1104223",
        "2014223",
        "3114223",
    ]
    assert (
        len({(each["MASTER_ADDR"], each["MASTER_PORT"], each["TORCHELASTIC_RUN_ID"]) for each in seen}) == 1
    )
    assert (seen[3]["cwd"], seen[3]["argv"], seen[3]["torch"]) == (str(work), ["$HOME; *"], False)

    assert read_result(open_folder(str(trainers.pod_folder))) == result
    [again] = trainers.pods(script("-c", "raise SystemExit(1)"), attempt=4)
    assert again.completes() == result


def test_command_after_two_dashes_runs_in_the_current_folder(trainers):
    (trainers.folder / "sitecustomize.py").write_text("import os; os.environ['THEIRS'] = str(os.getpid())")
    code = f"{SHOW_VARIABLES}\nprint('chained', os.environ['THEIRS'] == str(os.getpid()))"
    command = [*TRAIN, "--workers", 2, "--output", "out", "--", "python", "-c", code, "--lr", "1"]
    trainer = trainers.start(command, PYTHONPATH=trainers.folder)
    trainer.completes()
    seen = json.loads((trainers.folder / "out/work/1").read_text())
    assert (seen["cwd"], seen["argv"], seen["LOCAL_RANK"]) == (str(trainers.folder), ["--lr", "1"], "1")
    assert read_log(open_folder(str(trainers.folder / "out")), 0).count("chained True\n") == 2

    assert "--overwrite" in trainers.start(command).ends("InvalidConfig", 2).message
    trainers.start([*TRAIN, "--output", "out", "--overwrite", "--", "true"]).completes()
    assert not list((trainers.folder / "out/work").iterdir())


def test_work_folder_of_the_users_own_is_refused_and_a_fetched_one_is_not(trainers):
    def run(output, *flags):
        return trainers.start([*TRAIN, "--output", output, *flags, "--", "true"])

    (notes := trainers.folder / "out/work/notes").parent.mkdir(parents=True)
    notes.write_text("mine")
    for flags in ([], ["--overwrite"]):
        assert "work/ folder that no run has left" in run("out", *flags).ends("InvalidConfig", 2).message
    assert files_in(trainers.folder / "out") == {notes: b"mine"}

    saves = ["sh", "-c", 'echo "print(7 * 6)" > "$MNIST_OUTPUT_DIR/saved.py"']
    trainers.start([*TRAIN, "--output", "runs/first", "--", *saves]).completes()
    Client.local(trainers.folder / "runs").fetch("first", trainers.folder / "fetched")
    onward = trainers.start([*TRAIN, "--resume-from", "fetched", "--", "python", "saved.py"])
    onward.completes()
    assert "42\n" in onward.log

    (notes := trainers.folder / "fetched/work/notes").write_text("mine")
    files = files_in(trainers.folder / "fetched")
    assert "work/notes that no run has left" in run("fetched", "--overwrite").ends("InvalidConfig", 2).message
    assert files_in(trainers.folder / "fetched") == files
    notes.unlink()
    run("fetched", "--overwrite").completes()
    assert not list(notes.parent.iterdir())


def test_users_manifest_and_model_outlast_a_script_in_their_folder(trainers):
    def run(*flags):
        return trainers.start([*TRAIN, "--output", "out", *flags, "--", "true"])

    (out := trainers.folder / "out").mkdir()
    for name in ("manifest.yaml", "model.pt", "report.html"):
        (out / name).write_text("mine")
    assert "manifest.yaml that no run has left" in run("--overwrite").ends("InvalidConfig", 2).message
    (out / "manifest.yaml").rename(out / "mine.yaml")
    for _ in range(2):
        run("--overwrite").completes()
    assert {(out / name).read_text() for name in ("mine.yaml", "model.pt", "report.html")} == {"mine"}


def test_another_command_is_refused_once_an_unfinished_run_has_saved_something(trainers):
    def run(*words, flags=("--output", "out")):
        return trainers.start([*TRAIN, *flags, "--", "sh", "-c", *words])

    saves = 'touch "$MNIST_OUTPUT_DIR/state"; exit 1'
    run("typo").ends("Exception", 1)
    run(saves, "--lr=0.1", "--token=first-0123456789").ends("Exception", 1)
    files = files_in(trainers.folder / "out")
    message = run(saves, "--lr=0.2", "--token=first-0123456789").ends("InvalidConfig", 2).message
    assert ("--lr=0.1" in message, "--resume-from out" in message, "first-" in message) == (True, True, False)
    assert files_in(trainers.folder / "out") == files
    run(saves, "--lr=0.1", "--token=renewed-0123456789").ends("Exception", 1)
    onward = run('test -e "$MNIST_OUTPUT_DIR/state"', flags=("--output", "new", "--resume-from", "out"))
    onward.completes()
    assert "wins over this command" in onward.log


@pytest.mark.parametrize(
    ("words", "reason", "code", "message"),
    [
        (["--", "python", "tran.py"], "InvalidConfig", 2, "there is no tran.py in"),
        (["--", "python train.py"], "InvalidConfig", 2, "cannot run 'python train.py' (No such file"),
        (["--min-accuracy", "0.5", "--", "true"], "AccuracyTooLow", 1, "logged no accuracy"),
        (["--", "sh", "-c", "echo no data; exit 3"], "Exception", 1, "code 3 after printing 'no data'"),
        (["--", "sh", "-c", "kill -SEGV $$"], "Killed", 1, "was killed by SIGSEGV"),
        (["--", "python", "train.py"], "Exception", 1, "at parse.py:3: see the traceback"),
        (["--", "sh", "-c", "python train.py; exit $?"], "Exception", 1, "(rank 0) raised JSONDecodeError"),
        (["--", "python", "broken.py"], "Exception", 1, "raised SyntaxError: invalid syntax at broken.py:2"),
    ],
)
def test_failure_is_one_line(trainers, words, reason, code, message):
    (trainers.folder / "parse.py").write_text("import json\ndef parse():\n    json.loads('{')\n")
    (trainers.folder / "train.py").write_text("import parse\nparse.parse()\n")
    (trainers.folder / "broken.py").write_text("\nnot python at all\n")
    trainer = trainers.start([*TRAIN, *words])
    assert message in trainer.ends(reason, code).message
    assert trainer.log.count("error: ") == 1


def test_script_that_ignores_sigterm_is_killed_within_the_grace_period(trainers):
    code = "import os, signal, time; signal.signal(15, lambda *_: print('no'))"
    code += "; print('pid', os.getpid()); time.sleep(999)"
    [worker] = trainers.pods(script("-c", code), grace=2)
    pid = int(worker.says(r"pid (\d+)\n")[1])
    worker.process.terminate()
    assert "so it was killed" in worker.ends("Interrupted", 143).message
    assert ("\nno\n" in worker.log, process_state(pid)) == (True, "")


PEER_FAILS = """
import os, pathlib, signal, sys, time
def save(*_):
    time.sleep(0.2)
    print("saved on SIGTERM")
    sys.exit(1)
rank = int(os.environ["RANK"])
signal.signal(signal.SIGTERM, [save, signal.SIG_IGN, signal.SIG_DFL][rank])
pathlib.Path(f"ready{rank}").touch()
while rank < 2 or len(list(pathlib.Path().glob("ready*"))) < 3:
    time.sleep(0.02)
raise ValueError("no label")
"""


def test_peers_of_a_failed_rank_get_sigterm_and_then_sigkill(trainers):
    trainer = trainers.local(script("-c", PEER_FAILS, workers=3))
    assert "rank 2" in trainer.ends("Exception", 1).message
    assert "saved on SIGTERM\n" in trainer.log


def test_all_that_a_script_started_ends_with_its_supervisor(trainers):
    trainer = trainers.start([*TRAIN, "--", "sh", "-c", "sleep 999 & echo child $!; wait"])
    child = int(trainer.says(r"child (\d+)\n")[1])
    trainer.signal_all(signal.SIGKILL)
    until(lambda: process_state(child) in ("", "zombie"), "its end")


def test_work_is_kept_over_a_stop_and_a_crash_and_so_is_a_checkpoint(trainers, storage):
    (root, folder), spec, go = storage, script("-c", KEEPS_A_FILE, workers=2), trainers.folder / "go"
    workers = trainers.pods(spec, root=root, THEN="wait")
    for worker in workers:
        worker.says("noted")
    workers[1].process.terminate()
    for worker in workers:  # although the script exits with 0
        assert worker.ends("Interrupted", 143).message == "worker 1 was asked to stop and did so"
    assert "work/passing1" in folder.names("work")

    workers = trainers.pods(spec, root=root, attempt=1, THEN="crash", GO=go)
    for worker in workers:
        worker.says("noted")
    go.touch()
    assert [worker.exit_code() for worker in workers] == [1, 1]

    counting = f"""{KEEPS_A_FILE}
import mnist_runtime, torch
torch.distributed.init_process_group("gloo")
count = torch.nn.Linear(1, 1)
count.bias.data.zero_()
for step, number in mnist_runtime.steps(range(10), state={{"count": count}}):
    count.bias.data += number * (1 + torch.distributed.get_rank())
    if (step, then) == (4, "stop"):
        os.kill(os.getpid(), signal.SIGTERM)
note(str(count.bias.item()))
torch.distributed.destroy_process_group()
"""
    spec = script("-c", counting, workers=2)
    for worker in trainers.pods(spec, root=root, attempt=2, THEN="stop"):
        assert "saved step" in worker.ends("Interrupted", 143).message
    result, _ = (worker.completes() for worker in trainers.pods(spec, root=root, attempt=3, THEN="end"))
    assert result.resumed_from_step >= 5
    assert {name: folder.read(name) for name in folder.names("work")} == {
        "work/deep/er/0": b"wait saved crash stop saved end 45.0 ",
        "work/deep/er/1": b"wait saved crash stop saved end 90.0 ",
    }


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
@pytest.mark.preloaded
def test_shards_are_resumed_from_s3(trainers, storage):
    (root, folder), spec = storage, script("resumable.py", "fsdp", workers=2)
    workers = trainers.pods(spec, root=root, PACE=0.3, LOADER_WORKERS=0)
    workers[0].passes_step(2)
    workers[1].process.terminate()
    [step] = {worker.ends("Interrupted", 143).progress.step for worker in workers}
    result, _ = (each.completes() for each in trainers.pods(spec, root=root, attempt=1, LOADER_WORKERS=0))
    assert result.resumed_from_step == step
    calm = trainers.folder / "calm"
    trainers.local(spec, "--output", calm, LOADER_WORKERS=0).completes()
    assert folder.read("work/weights-1.pt") == (calm / "work/weights-1.pt").read_bytes()


# Each rank is in mid-write when the signal comes. Rank 0 dies of it, 1 ignores it, and 2 finishes its file.
WRITES = """
import os, signal, sys, time
rank = os.environ["RANK"]
file, log = open("snapshot" + rank, "wb", 0), open("log" + rank, "ab", 0)
def finish(*_):
    file.write(b" and the rest")
    sys.exit(0)
signal.signal(signal.SIGTERM, [signal.SIG_DFL, signal.SIG_IGN, finish][int(rank)])
file.write(b"half")
log.write(b"line")
print("writing", rank)
time.sleep(999)
"""


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_file_whose_writer_was_killed_does_not_replace_the_stored_one(trainers, storage):
    root, folder = storage
    for rank in range(3):
        folder.write(f"work/snapshot{rank}", b"good")
    [worker] = trainers.pods(script("-c", WRITES, processesPerWorker=3), root=root, grace=4)
    for rank in range(3):
        worker.says(f"writing {rank}")
    worker.process.terminate()
    worker.ends("Interrupted", 143)
    assert [folder.read(f"work/snapshot{rank}") for rank in range(3)] == [
        b"good",
        b"good",
        b"half and the rest",
    ]
    assert (folder.read("work/log0"), "is undone: work/snapshot0, work/snapshot1\n" in worker.log) == (
        b"line",
        True,
    )


def test_kill_within_any_usual_saver_leaves_the_old_file(trainers):
    (project := trainers.folder / "project").mkdir()
    command = [*TRAIN, "--output", "out", "--max-restarts", 1, "--", sys.executable, SCRIPTS / "savers.py"]
    assert Trainers(project).start(command).completes().restarts == 1


class Obedient:
    """Two workers on S3, whose ranks do as they are told."""

    def __init__(self, trainers, storage, *, seconds=0, **options):
        (root, self._folder), self._orders = storage, trainers.folder
        spec = script("obedient.py", workers=2, checkpoint={"everySeconds": seconds})
        self.workers = trainers.pods(spec, root=root, ORDERS=self._orders, **options)

    def run(self, rank, code, *, returns=True):
        (order := self._orders / f"order-{rank}").with_suffix(".new").write_text(code)
        order.with_suffix(".taken").unlink(missing_ok=True)
        order.with_suffix(".new").rename(order)
        self.workers[rank].wait(
            lambda: not (order.exists() or (returns and order.with_suffix(".taken").exists())), code
        )

    def stored(self):
        def files():
            work = read_work(self._folder)
            return {name: b"".join(work.content(name)) for name, each in work.entries.items() if each.size}

        return retry(files)


TREE = """
os.makedirs("run/empty"); Path("run/large").write_bytes(os.urandom(2 << 20)); os.chmod("run/large", 0o750)
os.utime("run/large", ns=(7, 7)); os.symlink("run", "latest"); os.symlink(os.path.abspath("run"), "absolute")
"""
HAS_TREE = """
found = os.stat("latest/large")
assert (found.st_mtime_ns, found.st_mode & 0o777, found.st_size) == (7, 0o750, 2 << 20)
assert (os.readlink("latest"), os.readlink("absolute")) == ("run", os.path.abspath("run"))
assert os.listdir("run/empty") == []
"""


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_work_comes_back_from_s3_as_it_was_and_only_what_a_worker_lacks_is_fetched(trainers, storage):
    (root, folder), run = storage, Obedient(trainers, storage, restarts=1)
    run.run(1, TREE + "Path('changed').write_text(str(os.stat('run/large').st_ctime_ns))")
    run.run(0, "os.kill(os.getpid(), 9)", returns=False)
    run.run(0, HAS_TREE)
    run.run(1, HAS_TREE + "assert int(Path('changed').read_text()) == found.st_ctime_ns")
    [piece] = read_work(folder).entries["run/large"].pieces
    run.run(0, "shutil.copy('run/large', 'copy')")
    run.workers[1].process.terminate()
    for worker in run.workers:
        worker.ends("Interrupted", 143)
    assert read_work(folder).entries["copy"].pieces == (piece,)

    check = f"import os; os.chdir(os.environ['MNIST_OUTPUT_DIR']){HAS_TREE}"
    for source, output in ((folder.location, "a"), ("a", f"{root}/b"), (f"{root}/b", "c")):
        trainers.local(script("-c", check), "--resume-from", source, "--output", output).completes()
    finished = open_folder(f"{root}/b")
    assert finished.read("work/run/large") == (trainers.folder / "c/work/run/large").read_bytes()
    assert sum(size for _, size in finished.sizes(".work/")) < 1 << 20


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
@pytest.mark.parametrize(("second", "left"), [("shard-1", b"old"), ("worker-1.log", b"new")])
def test_lost_worker_leaves_no_half_of_a_checkpoint_on_s3(trainers, storage, second, left):
    """Worker 0's newer file counts only if it cannot be such a half."""
    storage[1].write("work/shard-0", b"old")
    run = Obedient(trainers, storage)
    run.run(1, f"Path({second!r}).write_text('new'); time.sleep(0.5)")
    run.run(0, "Path('shard-0').write_text('new')")
    run.workers[1].signal_all(signal.SIGKILL)
    run.workers[0].exit_code()
    assert run.stored() == {"shard-0": left}


@pytest.mark.preloaded
@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_checkpoint_on_s3_is_never_newer_than_the_work_folder(trainers, storage):
    root, folder = storage
    (file := trainers.folder / "best.py").write_text(
        "import os, pathlib, time, mnist_runtime\n"
        "for step, _ in mnist_runtime.steps(range(9)):\n"
        "    pathlib.Path(os.environ['MNIST_OUTPUT_DIR'], 'best').write_text(str(step))\n"
        "    time.sleep(999 * (step == 3))\n"
    )
    [worker] = trainers.pods(script(file, checkpoint={"everySteps": 3, "everySeconds": 0}), root=root)
    worker.reaches(lambda beat: beat.checkpoint and beat.checkpoint.step == 3, "the checkpoint")
    assert b"".join(read_work(folder).content("best")) in (b"2", b"3")


# The ranks take turns without a pause. So no moment has rank 1 ahead, or more than one behind.
TAKING_TURNS = """
rank, turn = os.environ["RANK"], order.with_name("turn")
for step in range(10**9):
    while os.readlink(turn) != rank: pass
    Path(f"new-{rank}").write_text(str(step)); os.replace(f"new-{rank}", f"step-{rank}")
    os.symlink(str(1 - int(rank)), f"{turn}-{rank}"); os.replace(f"{turn}-{rank}", turn)
"""


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_every_generation_is_one_moment_of_all_workers_even_if_they_never_rest(trainers, storage):
    run, seen = Obedient(trainers, storage, seconds=1), set()
    (trainers.folder / "turn").symlink_to("0")
    for rank in range(2):
        run.run(rank, TAKING_TURNS, returns=False)

    def has_seen_two():
        if "step-1" in (stored := run.stored()):
            seen.add((int(stored["step-0"]), int(stored["step-1"])))
        return len(seen) > 1

    run.workers[0].wait(has_seen_two, "two generations")
    assert {first - second for first, second in seen} <= {0, 1}


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_file_that_another_program_is_writing_keeps_its_stored_version(trainers, storage):
    storage[1].write("work/model.h5", b"old")
    run = Obedient(trainers, storage)
    run.run(
        0, "os.write(os.open('model.h5', os.O_WRONLY | os.O_TRUNC), b'ha'); Path('other').write_text('1')"
    )
    run.workers[0].process.terminate()
    run.workers[0].ends("Interrupted", 143)
    assert run.stored() == {"model.h5": b"old", "other": b"1"}


def test_new_run_goes_on_with_the_files_of_the_one_that_it_resumes(trainers):
    code = "import os; open(os.environ['MNIST_OUTPUT_DIR'] + '/note', 'a').write('x')"
    code += "; exit(int(os.environ['CODE']))"
    trainers.local(script("-c", code), "--output", "old", CODE=1).ends("Exception", 1)
    trainers.local(script("-c", code), "--output", "new", "--resume-from", "old", CODE=0).completes()
    assert [(trainers.folder / each / "work/note").read_text() for each in ("old", "new")] == ["x", "xx"]
    assert ["holds no checkpoint" in each.log for each in trainers.started] == [False, True]


def test_second_script_that_asks_for_the_checkpoints_is_refused(trainers):
    """It asks as steps() does, which would cost two imports of torch."""
    (trainers.folder / "a.py").write_text(
        "from mnist_runtime.session import attach\nattach().channel.ask('loop')\nprint('granted')"
    )
    trainer = trainers.start([*TRAIN, "--output", "out", "--", "sh", "-c", "python a.py && python a.py"])
    assert "give each script a run of its own" in trainer.ends("InvalidConfig", 2).message
    assert trainer.log.count("granted\n") == 1


PASSING_NAN = """
import math, sys, torch, mnist_runtime as run
def train(steps, *, skips):
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for step in range(steps):
        loss = weight.sum() * (math.nan if step == 2 else 1)
        optimizer.zero_grad()
        loss.backward()
        if loss.isfinite() or not skips:
            optimizer.step()
        run.log(loss=loss)
train(6, skips=True)
print("survived")
train(3, skips=False)
"""


def test_loss_that_is_not_finite_counts_only_once_it_reaches_the_weights_even_in_the_last_step(trainers):
    trainer = trainers.local(script("-c", PASSING_NAN))
    assert "the loss is nan at step 8" in trainer.ends("NonFiniteLoss", 1).message
    assert "survived\n" in trainer.log


def test_slow_exit_is_no_stall(trainers):
    code = "import atexit, time; atexit.register(time.sleep, 6.5)"
    code += "; from mnist_runtime.session import attach; attach().end_step(1)"
    assert trainers.local(script("-c", code, recovery=IMPATIENT)).completes().steps == 1


def test_long_evaluation_is_left_alone_and_steps_are_counted(trainers):
    trainer = trainers.local(script("unchanged.py", "evaluate", workers=2, recovery=IMPATIENT))
    beat = trainer.reaches(lambda beat: beat.progress and beat.progress.steps_per_second, "a rate")
    assert (beat.stage, beat.progress.total_steps, beat.progress.steps_per_second <= 10) == (
        "Training",
        0,
        True,
    )
    trainer.passes_step(5)
    assert (
        'mnist_train_learning_rate{rank="0",run="run",run_namespace=""} 0.1\n' in trainer.get("/metrics")[1]
    )
    assert trainer.completes().steps == 10
    assert set(torch.load(trainers.folder / "model.pt")) == {"weight", "bias"}


def test_rank_outlives_a_message_of_several_megabytes(trainers):
    code = "import mnist_runtime as run, time; run.log(**{'x' * 3_000_000: 1}, loss=0.5); time.sleep(1)"
    assert trainers.local(script("-c", code)).completes().train_loss == 0.5
