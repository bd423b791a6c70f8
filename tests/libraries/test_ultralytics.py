import numpy as np
import pytest
from comparison import undisturbed, with_kills
from PIL import Image
from support import exact

from sturdyloader import Policy


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Returns a function that trains a new detector, and returns its weights and its images."""
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("images", "labels", "Ultralytics"):
        (tmp_path / name).mkdir()
    (tmp_path / "Ultralytics" / "Arial.ttf").touch()  # or it would be downloaded
    for number in range(24):
        pixels = np.random.default_rng(number).integers(256, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / "images" / f"{number}.png")
        (tmp_path / "labels" / f"{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (tmp_path / "data.yaml").write_text(f"{{path: {tmp_path}, train: images, val: images, nc: 1}}")

    def train(**settings):
        import ultralytics

        ultralytics.settings.update(sync=False)
        model, images = ultralytics.YOLO("yolo11n.yaml"), []

        def prepare(trainer):
            trainer.args.workers = 2  # on a CPU it sets them to 0
            stock = trainer.preprocess_batch
            trainer.preprocess_batch = lambda batch: (
                images.append(exact(batch["img"])) or stock(batch)
            )

        model.add_callback("on_pretrain_routine_start", prepare)
        model.train(
            data="data.yaml",
            epochs=2,
            imgsz=64,
            batch=2,
            device="cpu",
            amp=False,
            plots=False,
            pretrained=False,
            **settings,
        )
        return images, exact(model.trainer.model.state_dict())

    return train


@pytest.mark.parametrize("settings", [{}, {"mosaic": 0.0}, {"cache": "ram"}], ids=str)
def test_training_ends_with_the_same_weights(train, settings):
    def program():
        return train(close_mosaic=1, **settings)

    assert (with_kills(program) == undisturbed(program)) is True  # pytest's diff would take minutes


def test_where_its_mosaic_buffer_cannot_be_replayed_no_batch_is_lost_but_some_differ(train):
    def program():
        return train(close_mosaic=1)[0]

    ours = with_kills(program, policy=Policy(replay_timeout=1e-6))
    same = [a == b for a, b in zip(ours, undisturbed(program), strict=True)]
    assert len(same) == 24
    assert all(same[:3])
    assert not all(same)  # as the manual says
