"""nnU-Net's other pools: preprocessing, validation, prediction, ensembling and evaluation."""

import io
import json
import multiprocessing
import os
import shutil
import signal
import sys
import types
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
import torch
from nnunet_data import SPOILERS, cases_of, demo, in_nnunet, trainer_for, truncate, variables
from support import in_forked_trainer, run, wait_until, with_small_dev_shm
from test_mp_pool import crash, is_first

from sturdyloader import BadBatch, LoaderError, Policy, WorkerCrashed
from sturdyloader.nnunet.patches import patch_for
from sturdyloader.nnunet.pools.case_pool import CasePool
from sturdyloader.nnunet.progress import RECORD

CASES = [f"case{number}" for number in range(5)]


def contents(folder):
    logs = {
        *folder.rglob("training_log_*"),
        *folder.rglob("sturdyloader_*.jsonl"),
        *folder.rglob(RECORD.name),
    }
    paths = [path for path in folder.rglob("*") if path.is_file() and path not in logs]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.slow
def test_the_whole_life_cycle_with_a_kill_in_each_pool_leaves_the_stock_files(pristine, tmp_path):
    work, outputs, files = tmp_path / "work", {}, {}
    (tmp_path / "killed").mkdir()
    for mode in ("kill", "stock"):
        shutil.copytree(pristine / "raw", work / "raw")
        command = [sys.executable, Path(__file__).with_name("life_cycle.py"), mode]
        options = {"env": variables(work, DEMO_EPOCHS="1"), "cwd": work, "seconds": 800}
        outputs[mode] = run(with_small_dev_shm(command), **options).stderr
        files[mode] = contents(work)
        shutil.rmtree(work)
    assert files["kill"].keys() == files["stock"].keys()
    for each in files.values():  # another library compresses them
        for name in [name for name in each if name.endswith(".npz")]:
            each[name] = [array.tobytes() for array in np.load(io.BytesIO(each[name])).values()]
    assert [name for name in files["kill"] if files["kill"][name] != files["stock"][name]] == []
    assert sorted(path.name for path in (tmp_path / "killed").iterdir()) == [
        "determine compute_metrics",
        "determine load_postprocess_save",
        "ensemble merge_files",
        "evaluate compute_metrics",
        "in-place load_postprocess_save",
        "plan analyze_case",
        "plan check_cases",
        "plan create_paths_fn",
        "plan run_case_save",
        "plan verify_labels",
        "predict create_paths_fn",
        "predict export_prediction_from_logits",
        "predict read_case",
        "train compute_metrics",
        "train export_prediction_from_logits",
    ]
    deaths = [line for line in outputs["kill"].splitlines() if "died (SIGKILL)" in line]
    assert len(deaths) == 15
    assert all("case 'case" in line for line in deaths if "create_paths_fn" not in line)


def failure_of(function, *args, **kwargs):
    with pytest.raises(RuntimeError) as caught:
        function(*args, **kwargs)
    return type(caught.value), "\n".join(
        [str(caught.value), *getattr(caught.value, "__notes__", ())]
    )


def test_preprocessing_names_the_case_that_cannot_be_done_and_finishes_the_others(folder, nnunet):
    def main():
        from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

        return failure_of(DefaultPreprocessor(False).run, 1, "3d_fullres", "nnUNetPlans", 1)

    before = contents(cases_of(folder))
    (image := folder / "raw" / demo["DATASET"] / "imagesTr/case0_0000.nii.gz").write_bytes(b"")
    _, text = nnunet(main)
    assert f"case 'case0' ({image}" in text
    assert text.endswith("1 case could not be done: 'case0'. The others are finished.")
    assert contents(cases_of(folder)) == {k: v for k, v in before.items() if "case0" not in k}


@pytest.mark.parametrize("victim", [os.getpid, os.getppid], ids=["worker", "launcher"])
def test_unpacking_does_not_keep_a_file_that_a_dead_worker_began(victim, tmp_path, nnunet):
    def main():
        from nnunetv2.training.dataloading.utils import unpack_dataset

        def save_and_die(path, array, save=np.save):
            save(path, array)
            if is_first(tmp_path / "died"):
                truncate(Path(path))
                os.kill(victim(), signal.SIGKILL)
                signal.pause()

        np.save = save_and_die
        unpack_dataset(str(tmp_path), num_processes=1)

    np.savez(tmp_path / "a.npz", data=np.arange(999), seg=np.arange(9))
    nnunet(main)
    assert (tmp_path / "died").exists() and np.load(tmp_path / "a.npy").tolist() == [*range(999)]


def write_then_crash(output_file):
    from batchgenerators.utilities.file_and_folder_operations import save_pickle

    class Fatal:
        def __reduce__(self):
            crash()

    save_pickle([bytes(10**6), Fatal() if output_file.endswith("bad") else 0], output_file + ".pkl")


def test_a_case_that_always_kills_leaves_no_half_file_and_spares_the_earlier_one(tmp_path):
    (tmp_path / "bad.pkl").write_text("earlier")
    with pytest.raises(WorkerCrashed, match="case 'bad'"), CasePool(1, module=__name__) as pool:
        results = [
            pool.apply_async(write_then_crash, (str(tmp_path / n),)) for n in ("good", "bad")
        ]
        results[1].get()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.pkl", "good.pkl"]
    assert (tmp_path / "bad.pkl").read_text() == "earlier"


@pytest.mark.parametrize("moment", ["while writing", "afterwards"])
def test_postprocessing_in_place_is_done_once_through_a_link_and_a_death(folder, tmp_path, moment):
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

    def write_and_die(image, path, *args, write=SimpleITK.WriteImage):
        write(image, path, *args)
        if path.endswith("ours.nii.gz") and is_first(tmp_path / "died"):
            truncate(Path(path))
            crash()

    def rename_and_die(draft, path, rename=os.replace):
        rename(draft, path)
        if is_first(tmp_path / "died"):
            crash()

    def main():
        from nnunetv2.postprocessing.remove_connected_components import load_postprocess_save

        if moment == "afterwards":
            os.replace = rename_and_die
        else:
            SimpleITK.WriteImage = write_and_die
        for name, kind in (
            ("stock", multiprocessing.Pool),
            ("ours", partial(CasePool, module=__name__)),
        ):
            shutil.copy(folder / "raw" / demo["DATASET"] / "labelsTr/case0.nii.gz", tmp_path / name)
            (link := tmp_path / f"{name}.nii.gz").symlink_to(name)
            arguments = str(link), str(link), SimpleITKIO(), [partial(np.add, 1)], [{}]
            with kind(1) as pool:
                pool.apply(load_postprocess_save, arguments)
            assert link.is_symlink()

    in_forked_trainer(main)
    assert (tmp_path / "died").exists()
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "stock").read_bytes()


def initialized(fold):
    trainer = trainer_for(fold)
    trainer.initialize()
    trainer.inference_allowed_mirroring_axes = None
    return trainer


def predictor_for(trainer):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(use_mirroring=False, device=trainer.device, allow_tqdm=False)
    managers = trainer.plans_manager, trainer.configuration_manager
    weights = [trainer.network.state_dict()]
    predictor.manual_initialization(
        trainer.network, *managers, weights, trainer.dataset_json, "", None
    )
    return predictor


def test_a_prediction_goes_on_past_an_unreadable_image_and_arrays_give_the_stock_result(
    folder, nnunet, tmp_path
):
    images = folder / "raw" / demo["DATASET"] / "imagesTr"
    (images / "case1_0000.nii.gz").write_bytes(b"")

    def main():
        predictor = predictor_for(initialized(0))
        reader = predictor.plans_manager.image_reader_writer_class()
        cases = [reader.read_images([str(images / f"case{n}_0000.nii.gz")]) for n in (0, 2, 4)]
        arrays, properties = map(list, zip(*cases, strict=True))
        together = predictor.predict_from_list_of_npy_arrays(arrays, None, properties, None, 2)
        for case, segmentation in zip(cases, together, strict=True):
            assert np.array_equal(predictor.predict_single_npy_array(*case), segmentation)
        return failure_of(predictor.predict_from_files, str(images), str(tmp_path / "out"))

    _, text = nnunet(main)
    assert "1 case could not be done: 'case1'" in text
    done = sorted(path.name[:5] for path in (tmp_path / "out").glob("*.nii.gz"))
    assert done == ["case0", "case2", "case3", "case4"]


@pytest.mark.parametrize("edit", ["preprocessor", "iterator's helper"])
def test_an_edited_reading_runs_in_nnunets_own_processes(folder, nnunet, edit):
    def main():
        from nnunetv2.inference import data_iterators

        class Numbering(data_iterators.DefaultPreprocessor):
            count = 0

            def run_case_npy(self, *args):
                self.count += 1
                image, *rest = super().run_case_npy(*args)
                return image + self.count, *rest

        trainer = initialized(0)
        managers = trainer.plans_manager, trainer.dataset_json, trainer.configuration_manager
        if edit == "preprocessor":
            type(managers[2]).preprocessor_class = Numbering
        else:
            data_iterators.Manager = lambda: used.append(1) or multiprocessing.Manager()
        images = [np.ones((1, 4, 4, 4), np.float32) for _ in range(2)]
        arguments = images, None, [{"spacing": [1, 1, 1]} for _ in images], None, *managers, 1
        ours = data_iterators.preprocessing_iterator_fromnpy
        return [
            [each["data"].mean().item() for each in f(*arguments)] for f in (ours, ours.__wrapped__)
        ], used

    used = []
    (ours, stock), used = nnunet(main)
    assert ours == stock and len(used) == (0 if edit == "preprocessor" else 2)


def results_of(folder):
    """With the files of an earlier model for two cases."""
    results = folder / "results" / demo["DATASET"] / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    (results := results / "fold_all/validation").mkdir(parents=True)
    for key in "case1", "case3":
        shutil.copy(folder / "raw" / demo["DATASET"] / f"labelsTr/{key}.nii.gz", results)
        (results / f"{key}.npz").write_text("earlier probabilities")
    (results / "summary.json").write_text("earlier")
    return results


def break_export(folder, key):
    properties = cases_of(folder) / f"{key}.pkl"  # only its export needs this key
    properties.write_bytes(properties.read_bytes().replace(b"sitk_stuff", b"sitk_stuph"))


def counted_in(results):
    summary = json.loads((results / "summary.json").read_text())
    return [Path(each["prediction_file"]).name[:5] for each in summary["metric_per_case"]]


def set_aside_in(results):
    return {path.name: path.read_bytes() for path in results.glob("left_out_*/*")}


def validate():
    initialized("all").perform_actual_validation()


def test_a_validation_alone_gets_the_checks_and_lists_what_it_leaves_out(folder, nnunet):
    results, original = results_of(folder), contents(cases_of(folder))
    earlier = contents(results)
    SPOILERS["nan"](cases_of(folder), "case1")
    kind, text = nnunet(lambda: failure_of(validate))
    assert kind is BadBatch and "case 'case1'" in text and "--on-error skip" in text
    assert contents(results) == earlier
    logs = "".join(path.read_text() for path in results.parent.glob("training_log_*"))
    assert logs.count("this error was raised") == 1

    break_export(folder, "case3")
    nnunet(validate, on_error="skip")
    assert counted_in(results) == ["case0", "case2", "case4"]
    causes = json.loads((results / "left_out.json").read_text())["cases"]
    assert list(causes) == ["case1", "case3"]
    assert "such as nan" in causes["case1"] and "sitk_stuff" in causes["case3"]
    assert set_aside_in(results) == {k: v for k, v in earlier.items() if k != "summary.json"}

    for name, content in original.items():
        (cases_of(folder) / name).write_bytes(content)
    SPOILERS["label"](cases_of(folder), "case1")  # which the validation does not read
    nnunet(validate)
    assert counted_in(results) == CASES and not (results / "left_out.json").exists()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_validation_that_fails_leaves_the_files_that_stock_leaves(folder, nnunet, on_error):
    def fail():
        trainer = initialized("all")
        trainer.network.forward = None
        with pytest.raises((RuntimeError, TypeError)):
            trainer.perform_actual_validation()

    results = results_of(folder)
    earlier = contents(results)
    truncate(cases_of(folder) / "case1.b2nd")
    for call in partial(in_nnunet, folder), partial(nnunet, on_error=on_error):
        call(fail)
        assert contents(results) == earlier


def test_a_trainers_own_validation_is_not_stopped_for_cases_that_it_does_not_read(folder, nnunet):
    def main():
        stock = initialized("all")

        class Own(type(stock)):
            def perform_actual_validation(self):
                return "done"

        plans = stock.plans_manager.plans | {"continue_training": False}
        return Own(
            plans, "3d_fullres", "all", stock.dataset_json, stock.device
        ).perform_actual_validation()

    SPOILERS["nan"](cases_of(folder), "case1")
    assert nnunet(main) == "done"


def test_whatever_ends_a_training_is_in_its_log(nnunet):
    def main():
        trainer = initialized(0)
        trainer.on_train_start = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            trainer.run_training()
        return Path(trainer.log_file).read_text()

    assert nnunet(main).endswith("ZeroDivisionError: division by zero\n")


def test_ranks_agree_on_what_is_left_out_and_wait_no_longer_than_on_stock(folder, nnunet, tmp_path):
    def rank_of_two(rank):
        from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
        from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as module

        def load_case(self, key, stock=nnUNetDatasetBlosc2.load_case):
            steps.append("read")
            return stock(self, key)

        def gather(*args, stock=torch.distributed.all_gather_object):
            steps.append("meet")
            return stock(*args)

        def score(*args, stock=module.compute_metrics_on_folder, **kwargs):
            wait_until((tmp_path / "rank 1 has returned").exists, 60)
            return stock(*args, **kwargs)

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        trainer, store, steps = initialized("all"), (tmp_path / "store").as_uri(), []
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        trainer.set_deep_supervision_enabled(False)
        trainer.is_ddp, trainer.local_rank = True, rank
        trainer.set_deep_supervision_enabled = lambda _: None
        nnUNetDatasetBlosc2.load_case, torch.distributed.all_gather_object = load_case, gather
        module.compute_metrics_on_folder = score
        trainer.perform_actual_validation()
        (tmp_path / f"rank {rank} has returned").touch()
        assert "read read meet" not in " ".join(steps)

    def main():
        (other := multiprocessing.Process(target=rank_of_two, args=(1,))).start()
        rank_of_two(0)
        other.join()
        return other.exitcode

    results = results_of(folder)
    earlier = contents(results)
    for key in ("case0", "case1"):  # each rank reads one of them
        SPOILERS["nan"](cases_of(folder), key)
    break_export(folder, "case3")  # which is rank 1's
    assert nnunet(main, on_error="replace", max_skipped=None) == 0
    listed = json.loads((results / "left_out.json").read_text())
    assert (listed["version"], list(listed["cases"])) == (1, ["case0", "case1", "case3"])
    assert counted_in(results) == ["case2", "case4"]
    assert set_aside_in(results) == {k: v for k, v in earlier.items() if k != "summary.json"}
    assert not list(results.glob(".*"))


@pytest.mark.parametrize("fold", [0, "all"])
def test_a_half_preprocessed_folder_trains_only_if_a_split_chose_its_cases(folder, nnunet, fold):
    for path in cases_of(folder).glob("case4*"):
        path.unlink()

    def main():
        os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
        return next(initialized(fold).get_dataloaders()[0])["data"].ndim

    kind, text = nnunet(lambda: failure_of(main))
    assert kind is LoaderError and "has 4 of the 5 cases that dataset.json declares" in text
    splits = cases_of(folder).parent / "splits_final.json"
    assert not splits.exists()
    splits.write_text(json.dumps([{"train": CASES[:3], "val": CASES[3:4]}]))
    assert nnunet(main) == 5


def test_a_module_that_looks_different_is_left_alone_with_one_line(caplog):
    for name in ("nnunetv2.ensembling.ensemble", "nnunetv2.inference.data_iterators"):
        module = types.ModuleType(name)
        module.Pool, module.preprocessing_iterator_fromfiles = multiprocessing.Pool, lambda files: 0
        before = dict(vars(module))
        patch_for(name, Policy)(module)
        assert vars(module) == before
        assert sum(f"of {name} alone" in line for line in caplog.messages) == 1


def test_other_peoples_pools_stay_as_they_are(nnunet):
    def main():
        from nnunetv2.ensembling import ensemble

        theirs, ours = (
            each.get_context("spawn") for each in (multiprocessing, ensemble.multiprocessing)
        )
        with theirs.Pool(1) as first, ours.Pool(1) as second:
            return type(first), type(second).__name__

    assert nnunet(main) == (multiprocessing.pool.Pool, "CasePool")
