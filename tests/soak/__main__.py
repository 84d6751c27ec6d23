"""`make soak`: long campaigns of seeded faults. Each ends with an error if a promise is broken."""

import argparse
import importlib
import shutil
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
campaigns = parser.add_subparsers(dest="campaign", required=True)
for name, text in (
    ("local", "faults in workers on loopback"),
    ("large", "the same, during the saves of a large state"),
    ("cluster", "faults on a cluster"),
):
    add = campaigns.add_parser(name, help=text).add_argument
    add("faults", type=int)
    add("--seed", type=int, default=0)
add = campaigns.add_parser("files", help="faults in scripts that save for themselves").add_argument
add("faults", type=int, help="for each of the four runs")
add("--seed", type=int, default=0)
add("--local", action="store_true", help="with workers on loopback, and no cluster")
add = campaigns.add_parser("scripts", help="scripts drawn from parts, with and without faults").add_argument
add("count", type=int, nargs="?", default=300)
add("--seed", type=int, default=0, help="of the first script; the others count on from it")
add("--jobs", type=int, default=4, help="scripts at a time")
add("--real", action="store_true", help="start the real command for each run, which is slower")
add = campaigns.add_parser("frameworks", help="scripts of Trainer, Lightning and the like").add_argument
add("names", nargs="*", help="of the scripts, in place of all")
add("--faults", type=int, default=10, help="kills for each script, and as many stops")
add("--seed", type=int, default=0)
add("--real", action="store_true", help="start the real command each time, which is slower")
add = campaigns.add_parser(
    "diagnosis", help="runs that are slow, hang or diverge, and healthy ones"
).add_argument
add("count", type=int, nargs="?", default=100)
add("--seed", type=int, default=0, help="of the first run; the others count on from it")
add("--jobs", type=int, default=4, help="runs at a time")
add = campaigns.add_parser("warm", help="six of the frameworks' scripts, with warm restarts").add_argument
add("names", nargs="*", help="of the scripts, in place of all")
add("--faults", type=int, default=3, help="kills for each script")
campaigns.add_parser("frameworks_on_nodes", help="two of those, through a drain and a power loss")
campaigns.add_parser("shards_on_nodes", help="FSDP2 through the power loss of each of three nodes")
campaigns.add_parser("disks", help="the default storage, through a drain and the loss of each node")
campaigns.add_parser("hidden", help="mnist-train verify on each kind of hidden state")
campaigns.add_parser("upgrade", help="runs of a release, while the chart is upgraded").add_argument("release")

flags = vars(parser.parse_args())
name, began = flags.pop("campaign"), time.monotonic()
campaign = importlib.import_module(f"tests.soak.{name}")
faults = [flags.pop("faults")] if "faults" in flags else []
if name == "cluster":
    print(campaign.soak(*faults, **flags))
else:
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"the runs are in {folder}, which stays after a failure", flush=True)
    print(campaign.soak(folder, *faults, **flags))
    shutil.rmtree(folder)
print(f"all promises held, in {(time.monotonic() - began) / 60:.0f} minutes")
