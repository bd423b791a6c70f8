"""What to change, in terms of the settings that this run's user has."""

from sturdyloader.events.records import Record
from sturdyloader.events.waits import CAUSES
from sturdyloader.text.units import counted

_NEARLY_FULL = 0.9
_FEW_BATCHES = 10  # for each worker, below which starting it is much of the wait


def is_nearly_full(memory: Record | None) -> bool:
    return bool(memory and memory["memory"] >= _NEARLY_FULL * memory["limit"] > 0)


def advise(run: Record) -> list[str]:
    """Waiting and memory are judged by recent jobs only: the settings may have changed."""
    job, processes = run["jobs"][run["waiting"]["job"]], run["waiting"]["processes"]
    loader = processes[0]["loaders"][0] if processes else {"loader": ""}
    is_augmenter = "Augmenter" in loader["loader"]
    is_nnunet = (
        loader["loader"] in ("training", "validation")
        or any(
            each["program"].lower().startswith(("nnunet", "run_training"))
            for each in job["processes"]
        )
        or (is_augmenter and run["path"].rpartition("fold_")[2] in (*"0123456789", "all"))
    )
    setting = (
        "nnUNet_n_proc_DA" if is_nnunet else "num_processes" if is_augmenter else "num_workers"
    )
    actions = {e["action"] for e in run["memory"]["actions"] if e["last_time"] >= job["began"]}
    recent = [e for later in run["jobs"][run["waiting"]["job"] :] for e in later["processes"]]
    lacks_memory = (
        bool(actions - {"saw the trainer grow", "saw a worker grow"})
        or any(e["out_of_memory"] and e["time"] >= job["began"] for e in run["deaths"]["all"])
        or any(e["how"] == "unknown" and is_nearly_full(e["last_memory"]) for e in recent)
    )
    peak = run["memory"]["peak"]
    is_full = lacks_memory or (is_nearly_full(peak) and peak["time"] >= job["began"])
    is_full = is_full or any(is_nearly_full(each["last_memory"]) for each in recent)
    advice = []
    if lacks_memory:
        advice.append(
            f"Memory ran short. Give the job more (in Slurm, --mem), or lower {setting}. If "
            "workers keep growing, `sturdyloader run --max-worker-memory SIZE` replaces them."
        )
    if "saw the trainer grow" in actions:
        advice.append("The trainer itself grew. Look for batches, losses or outputs that it keeps.")
    match run["waiting"]["verdict"]:
        case verdict if verdict in (*CAUSES, "waiting now and then") and _are_brief(loader):
            advice.append(
                f"{loader['count']:,} loaders each started workers for a few batches. Keep one "
                "loader and its workers (persistent_workers=True), or load those without workers."
            )
        case "starting epochs" | "slow sampler" | "slow samples" if loader["remedy"]:
            advice.append(loader["remedy"])
        case "short of CPU":
            measured = "" if is_full else loader["remedy"]
            advice.append(measured or _for_cpu(processes[0], job, setting, is_full))
            if is_nnunet:
                advice.append(
                    "See that nnU-Net's training log says `fast augmentation is on`. If it is "
                    "off, the line there says why."
                )
        case "waiting on storage":
            more = "" if is_full else f", or raise {setting} from {loader['workers']}"
            advice += [loader["remedy"]] * bool(loader["remedy"] and not is_full)
            data = "nnUNet_preprocessed" if is_nnunet else "the data"
            advice.append(f"Copy {data} to a local disk{more}.")
            if setting == "num_workers":
                advice.append(
                    "If the dataset is thread-safe, Policy(fetch_threads=16) or `sturdyloader run "
                    "--fetch-threads 16` reads the samples of a batch at the same time."
                )
        case "waiting now and then" if setting == "num_workers":
            advice.append(
                "If the waits are at the start of epochs, use persistent_workers=True. Otherwise a "
                "higher prefetch_factor evens out slow samples."
            )
    if any(not each["came_back"] for each in run["left_out"]) or any(
        each["is_final"] and each["sample"] for each in run["deaths"]["all"]
    ):
        target = "DATASET_ID" if is_nnunet else "module:callable"
        advice.append(f"`sturdyloader scan {target}` reads every sample and lists the bad ones.")
    return advice


def _are_brief(loaders: Record) -> bool:
    count, workers = loaders["count"], loaders["workers"]
    return bool(count > 1 and loaders["batches"] < _FEW_BATCHES * count * workers)


def _for_cpu(process: Record, job: Record, setting: str, is_full: bool) -> str:
    workers, cpus = process["loaders"][0]["workers"], process["cpus"]
    ranks = len({each["rank"] for each in job["processes"] if each["host"] == process["host"]})
    more_cores = "Ask for more cores (in Slurm, --cpus-per-task)"
    if is_full:
        return f"{more_cores} and more memory before you raise {setting}: memory was nearly full."
    if not cpus:
        return f"Raise {setting} from {workers}, if there are cores for more workers."
    cores = counted(cpus, "core")
    if workers >= cpus - 1:  # the trainer needs one
        return (
            f"{more_cores} and raise {setting} with them, or make loading a sample cheaper. It "
            f"is {workers} now, on {cores}, so raising it alone will not help."
        )
    if ranks > 1:
        return (
            f"Raise {setting} from {workers} if cores are free. The process could use {cores}, "
            f"which the {ranks} ranks on its node may share. {more_cores} otherwise."
        )
    return f"Raise {setting} from {workers} to at most {cpus - 1}. The process could use {cores}."
