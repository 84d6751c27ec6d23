"""The result of an ordinary run, for the tests of every part."""

from mnist_api.result import Result

RESULT = Result(
    model="fast",
    engine="ddp",
    precision="fp32",
    device="cpu",
    world_size=2,
    epochs=2,
    steps=470,
    samples_seen=120_000,
    resumed_from_step=0,
    train_loss=0.08312,
    test_loss=0.03,
    accuracy=0.9921,
    train_seconds=5.0,
    samples_per_second=24_000.4,
    weights_sha256="ab" * 32,
)
