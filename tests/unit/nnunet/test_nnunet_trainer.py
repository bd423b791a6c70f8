"""Finding the nnU-Net trainer on the stack, and writing to its log."""

import pytest

from sturdyloader import NonDetMultiThreadedAugmenter, Policy
from sturdyloader.nnunet.trainer import calling_trainer

pytestmark = pytest.mark.portable


class Trainer:
    print_to_log_file = None

    def get_dataloaders(self, make):
        return make()


class Flaky:
    draws = 0

    def set_thread_id(self, worker):
        pass

    def __next__(self):
        self.draws += 1
        return {"data": 1 / (self.draws - 1)}


def test_the_calling_trainer_is_found_and_its_log_gets_the_warnings(tmp_path):
    (trainer := Trainer()).log_file = tmp_path / "log.txt"
    assert (calling_trainer(), trainer.get_dataloaders(calling_trainer)) == (None, trainer)
    policy = Policy(retries=1, retry_delay=0.001)
    augmenter = NonDetMultiThreadedAugmenter(Flaky(), None, 0, policy=policy)
    assert trainer.get_dataloaders(augmenter.next) == {"data": 1}
    assert ": sturdyloader: ZeroDivisionError: " in trainer.log_file.read_text()
