"""A picture as people have it comes to look like the training images."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from mnist_api.failure import TrainingError
from mnist_trainer.results.card import Card
from mnist_trainer.results.image_stats import ImageStats, measure_stats
from mnist_trainer.results.preprocess import fit_picture

SHAPE = (1, 28, 28)


def ring(size, box, *, width, ink=255, paper=0, mode="L"):
    image = Image.new(mode, size, paper)
    ImageDraw.Draw(image).ellipse(box, outline=ink, width=width)
    return image


TRAINED = np.array(ring((28, 28), (7, 4, 20, 23), width=3))[None]
LOOK = measure_stats(TRAINED[None].repeat(5, 0))


def fit(tmp_path, image, look=LOOK, name="a.png", **options):
    image.save(tmp_path / name)
    card = Card(
        model="fast", input_shape=SHAPE, class_names=("a", "b"), look=look, data={}, data_fingerprint=""
    )
    return fit_picture(tmp_path / name, card, **options)


def photograph():
    """A thin line off the centre, on grainy paper in uneven light, with a speck."""
    image = ring((1200, 900), (700, 100, 980, 500), width=7, ink=70, paper=230)
    ImageDraw.Draw(image).ellipse((100, 800, 108, 808), fill=40)
    grain = np.random.default_rng(0).normal(0, 4, (900, 1200))
    return Image.fromarray((np.array(image) * np.linspace(0.6, 1, 1200) + grain).clip(0, 255).astype("u1"))


def likeness(one, other):
    return np.corrcoef(one.ravel(), other.ravel())[0, 1]


def test_look_is_measured_from_the_images():
    assert (LOOK.polarity, LOOK.extent) == ("light-on-dark", pytest.approx(20 / 28, abs=0.01))
    assert LOOK.stroke == pytest.approx(3, abs=0.6)
    assert measure_stats(255 - TRAINED[None]).polarity == "dark-on-light"
    assert (
        measure_stats(np.random.default_rng(0).integers(256, size=(9, 3, 8, 8), dtype="u1")).polarity
        == "none"
    )
    assert measure_stats(np.stack([np.roll(TRAINED, shift, 2) for shift in (-6, 6)])).centring == "none"


@pytest.mark.parametrize(
    "image",
    [
        photograph(),
        ring((300, 300), (20, 90, 160, 290), width=30),
        ring((300, 300), (20, 90, 160, 290), width=8, ink="blue", paper="white", mode="RGB"),
        ring((300, 300), (20, 90, 160, 290), width=8, ink="black", paper=0, mode="RGBA"),
        ring((300, 300), (20, 90, 160, 290), width=8, ink="white", paper=0, mode="RGBA"),
    ],
    ids=["photograph", "chalk", "blue pen", "black on nothing", "white on nothing"],
)
def test_drawing_comes_to_look_like_the_training_images(tmp_path, image):
    assert likeness(fit(tmp_path, image).image, TRAINED) > 0.85


def test_model_of_dark_on_light_gets_dark_on_light(tmp_path):
    fitted = fit(tmp_path, photograph(), measure_stats(255 - TRAINED[None]))
    assert likeness(fitted.image, 255 - TRAINED) > 0.85
    assert "inverted" not in fitted.steps


def test_image_like_the_training_images_is_left_alone_and_its_negative_only_inverted(tmp_path):
    shifted = np.roll(TRAINED, 3, 2)
    for pixels, steps in ((shifted, []), (255 - shifted, ["inverted"])):
        fitted = fit(tmp_path, Image.fromarray(pixels[0]))
        np.testing.assert_array_equal(fitted.image, shifted)
        assert fitted.steps == steps


@pytest.mark.parametrize("options", [{"as_is": True}, {"look": ImageStats(polarity="none")}])
def test_nothing_is_inverted_if_asked_or_for_a_model_of_photographs(tmp_path, options):
    fitted = fit(tmp_path, Image.fromarray(255 - TRAINED[0]), **options)
    np.testing.assert_array_equal(fitted.image, 255 - TRAINED)


def test_blank_page_gets_no_answer(tmp_path):
    for page in (np.full((50, 50), 255), np.linspace(150, 250, 50)[None].repeat(50, 0)):
        with pytest.raises(TrainingError, match="is blank"):
            fit(tmp_path, Image.fromarray(page.astype("u1")))
