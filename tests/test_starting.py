"""Fork, spawn, forkserver and the clean start."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from front_ends import ENDLESS, ITERABLE, MAP, ORDERED, front_ends
from sources import Accident, Calling, Filled, Noisy, block, firsts, kill, segfault
from support import (
    environment,
    exact,
    kill_worker,
    linux_only,
    needs,
    run,
    run_forked_script,
    run_script,
    seed_everything,
    slow,
    started,
    take,
    wait_until,
    worker_pids,
    write_script,
)
from torch.utils.data._utils.collate import default_collate_fn_map

from sturdyloader import DataLoader, LoaderError, Policy, WorkerCrashed, WorkerHung

SETTING = "as imported"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Returns a function that writes a module and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    name = f"module_{tmp_path.name}"

    def make(source):
        write_script(tmp_path, source, f"{name}.py")
        return __import__(name)

    yield make
    sys.modules.pop(name, None)


@pytest.mark.parametrize("method", ["spawn", slow("forkserver")])
def test_same_bytes_as_torch_through_kills_with_lambdas_and_local_classes(method, tmp_path):
    class Local(Noisy):
        pass

    class Wrapped(list):
        pass

    seed_everything()
    expected = list(torch.utils.data.DataLoader(Noisy(), 4, True, num_workers=2))
    seed_everything()
    loader = DataLoader(
        Local(22, Accident(tmp_path, kill, {3, 17})),
        4,
        True,
        num_workers=2,
        collate_fn=lambda samples: Wrapped([torch.utils.data.default_collate(samples)]),
        multiprocessing_context=method,
    )
    assert exact(list(loader)) == exact([Wrapped([batch]) for batch in expected])
    assert loader.stats().restarts == 2


@pytest.mark.parametrize("method", ["spawn", slow("clean")])
@pytest.mark.slow
def test_a_worker_that_imported_for_itself_shows_its_stack(method, tmp_path):
    accident = Accident(tmp_path, block, {3})
    loader = MAP.make(accident, workers=1, start_method=method, hang_timeout=2, max_restarts=0)
    assert "in block" in MAP.error_from(loader, WorkerHung).stack


@pytest.mark.parametrize("front", [slow(ITERABLE), ORDERED, slow(ENDLESS)], ids=repr)
@pytest.mark.slow
def test_the_other_front_ends_under_spawn(front, tmp_path):
    loader = front.make(Accident(tmp_path, kill, {7}), start_method="spawn")
    assert front.check(loader).restarts == 1


SHARED_BY_NAME = """
    import torch, sturdyloader

    class Scaled:
        def __init__(self):
            self.scale = torch.tensor(3)

        def __getstate__(self):
            return {"scale": self.scale.clone()}  # as a torch.Generator does with its state

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return int(self.scale * index)

    if __name__ == "__main__":
        torch.multiprocessing.set_sharing_strategy("file_system")
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        print(list(sturdyloader.DataLoader(Scaled(), None, **options)))
"""


def test_a_tensor_that_exists_only_for_the_pickle_reaches_the_workers(tmp_path):
    assert run_forked_script(tmp_path, SHARED_BY_NAME).stdout == "[0, 3, 6]\n"


class Sharing:
    def __init__(self, context, manager):
        self.lock, self.count, self.queue = context.Lock(), context.Value("i"), context.Queue()
        self.squares, self.seen = manager.dict({i: i * i for i in range(500)}), manager.list()
        self.shared = torch.zeros(500).share_memory_()

    def __len__(self):
        return 500

    def __getitem__(self, index):
        with self.lock:
            self.count.value += 1
        self.queue.put(index)
        self.seen.append(index)
        self.shared[index] = 1
        return self.squares[index]


@pytest.mark.parametrize(
    ("made_with", "method"), [("fork", "fork"), ("spawn", "spawn"), slow("spawn", "clean")]
)
def test_locks_values_queues_and_proxies_behave_as_in_stock_workers(made_with, method):
    with multiprocessing.get_context("fork").Manager() as manager:
        dataset = Sharing(multiprocessing.get_context(made_with), manager)
        with DataLoader(dataset, None, num_workers=2, policy=Policy(start_method=method)) as loader:
            assert list(loader) == [index * index for index in range(500)]
        assert dataset.count.value == dataset.shared.sum() == 500
        assert sorted(dataset.queue.get(timeout=30) for _ in range(500)) == list(range(500))
        assert sorted(dataset.seen) == list(range(500))


def test_what_cannot_be_sent_is_named_by_its_attribute_path():
    dataset = Filled(4)
    dataset.readers = {"ct": [threading.Lock()]}
    with pytest.raises(LoaderError, match=r"^dataset\.readers\['ct'\]\[0\] cannot be sent"):
        iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    lock = threading.Lock()
    loader = DataLoader([1], num_workers=1, collate_fn=lambda samples: lock.locked())
    loader.multiprocessing_context = "forkserver"
    with pytest.raises(LoaderError, match=r"^collate_fn -> lock cannot be sent"):
        iter(loader)


READER = """
    VERSION = "old"

    class Reader:
        def __init__(self, path):
            self.path = path

        def __getstate__(self):
            return self.path

        def __setstate__(self, path):
            self.file = open(path, "rb", buffering=0)

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return VERSION, self.file.read(1)[0]
"""


@pytest.mark.slow
def test_under_spawn_each_worker_unpickles_for_itself_and_runs_the_old_code(module, tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(99)))
    reader = module(READER)
    dataset = reader.Reader(str(tmp_path / "bytes"))
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="spawn")
    batches = iter(loader)
    assert [byte for _, byte in take(batches, 6)] == [0, 0, 1, 1, 2, 2]
    write_script(tmp_path, READER.replace('"old"', '"edited"'), reader.__file__)
    kill_worker(loader, 0)
    assert {version for version, _ in batches} == {"old"}
    assert {version for version, _ in loader} == {"edited"}  # as with torch


IMPORTING = """
    import atexit, os, sys, threading
    import numpy as np, torch
    import sturdyloader

    IMPORTED_BY = os.getpid()
    OWN = np.random.default_rng().random(), np.random.rand(), torch.rand(1).item()
    FILE = open(__file__, "rb", buffering=0)
    LOG = open(f"{__file__}.{sys.argv[2]}", "a")
    atexit.register(LOG.write, "ended ")
    THREAD = threading.Thread(target=threading.Event().wait, daemon=True)
    THREAD.start()
    torch.set_num_threads(2)
    torch.ones(1 << 20).add_(1)

    def look(samples):
        LOG.write("loaded ")
        facts = IMPORTED_BY == os.getpid(), THREAD.is_alive(), FILE.read(9), torch.get_num_threads()
        return repr(facts), OWN

    if __name__ == "__main__":
        Loader = sturdyloader.DataLoader if sys.argv[2] == "ours" else torch.utils.data.DataLoader
        multiprocessing = torch.multiprocessing.get_context(sys.argv[1])
        multiprocessing.set_forkserver_preload([])
        first, second = Loader(
            [0, 0], num_workers=2, collate_fn=look, multiprocessing_context=multiprocessing
        )
        print(first[0], second[0], [a != b for a, b in zip(first[1], second[1])])
        atexit.unregister(LOG.write)  # only the workers' ending is the subject
"""


def test_each_worker_imports_the_users_code_for_itself(tmp_path):
    done = run_forked_script(tmp_path, IMPORTING, "spawn", "ours")
    facts = (True, True, b"\nimport a", 1)
    assert done.stdout == f"{facts} {facts} [True, True, True]\n"
    assert (tmp_path / "train.py.ours").read_text() == "loaded ended loaded ended "
    assert "sturdyloader" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_import_the_users_code_as_torchs_do(method, tmp_path):
    ours, stock = (
        run_forked_script(tmp_path, IMPORTING, method, kind) for kind in ("ours", "stock")
    )
    assert ours.stdout == stock.stdout
    logs = [(tmp_path / f"train.py.{kind}").read_text() for kind in ("ours", "stock")]
    assert logs[0] == logs[1]
    assert "False" not in ours.stdout
    assert "sturdyloader" not in ours.stderr


NUMBA = """
    import numba, numpy as np, sturdyloader

    @numba.njit("f4[:](f4[:])", parallel=True)
    def double(values):
        result = np.empty_like(values)
        for place in numba.prange(len(values)):
            result[place] = 2 * values[place]
        return result

    def collate(samples):
        return double(np.full(1000, samples[0], np.float32)).sum()

    if __name__ == "__main__":
        options = {"num_workers": 1, "collate_fn": collate}
        print(*sturdyloader.DataLoader([1, 2], multiprocessing_context="spawn", **options))
"""


@needs("numba")
@pytest.mark.slow
def test_a_parallel_numba_function_is_right_under_spawn(tmp_path):
    done = run_script(tmp_path, NUMBA, env=environment(NUMBA_THREADING_LAYER="omp"))
    assert done.stdout.split() == ["2000.0", "4000.0"]


@pytest.mark.slow
def test_a_script_that_must_be_imported_before_torch_gets_fresh_workers(tmp_path):
    script = """
        import sys
        if "torch" in sys.modules:
            raise ImportError("import the simulator before torch")
        from sturdyloader import DataLoader
        if __name__ == "__main__":
            print(*DataLoader([7], None, num_workers=1, multiprocessing_context="spawn"))
    """
    assert run_script(tmp_path, script).stdout == "7\n"


@pytest.mark.slow
@pytest.mark.parametrize("fresh", ["true", "false"])
@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]], ids=["file", "module"])
def test_a_replacement_runs_the_script_as_it_was(command, fresh, tmp_path):
    script = """
        import pathlib
        from support import kill_worker
        from sturdyloader import DataLoader
        def version(samples):
            return "old"
        if __name__ == "__main__":
            loader = DataLoader(range(9), num_workers=1, collate_fn=version)
            loader.multiprocessing_context = "spawn"
            next(batches := iter(loader))
            path = pathlib.Path(__file__)
            path.write_text(path.read_text().replace('"old"', '"edited"'))
            kill_worker(loader, 0)
            print(*set(batches))
    """
    write_script(tmp_path, script)
    variables = environment(STURDYLOADER_FRESH_WORKERS=fresh)
    assert run([sys.executable, *command], cwd=tmp_path, env=variables).stdout == "old\n"


@pytest.mark.slow
def test_fresh_workers_by_policy_are_replaced_too(tmp_path):
    with MAP.make(Accident(tmp_path, segfault, {7}), workers=1, fresh_workers=True) as loader:
        batches = iter(loader)
        assert psutil.Process(worker_pids(loader, 1)[0]).ppid() == os.getpid()
        MAP.check_delivers_all(batches)
    assert "in segfault" in loader.stats().faults[0].stack


class Observer:
    def __init__(self):
        self.private, self.epoch = torch.zeros(4), 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.private += 1
        return SETTING, os.environ["OBSERVED"], self.epoch, self.private[0].item(), os.getppid()


@linux_only  # elsewhere there is no launcher
@pytest.mark.slow
def test_a_clean_start_keeps_its_imports_between_epochs_but_sees_each_epochs_dataset(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SETTING", "changed")
    dataset, launchers = Observer(), set()
    with DataLoader(dataset, None, num_workers=2, policy=Policy(start_method="clean")) as loader:
        for dataset.epoch in range(3):
            monkeypatch.setenv("OBSERVED", str(dataset.epoch))
            batches = iter(loader)
            parent = psutil.Process(worker_pids(loader, 2)[0]).parent()
            wait_until(lambda parent=parent: len(parent.children()) == 3)  # a spare, with this job
            for *seen, launcher in batches:
                assert seen == ["as imported", str(dataset.epoch), dataset.epoch, 1]
                launchers.add(launcher)
    assert len(launchers) == 1
    assert not dataset.private.is_shared()


PROJECT = """
    import sys
    import numpy as np
    from sources import Filled, segfault

    CONFIG = {"data": {"scale": 1}}
    TABLE = np.zeros(3)

    def normalise(values):
        return values

    class BreaksInForks(Filled):
        "Like a native library that was in use when the process forked."

        offset = 0

        def __getitem__(self, index):
            import late_settings
            if hasattr(sys, "library_in_use"):
                segfault()
            return super().__getitem__(index)
"""


@pytest.fixture
def project(module, tmp_path, monkeypatch):
    write_script(tmp_path, "ROOT = 'as imported'", "late_settings.py")
    monkeypatch.setattr(sys, "library_in_use", True, raising=False)
    project = module(PROJECT)
    __import__("late_settings")
    yield project
    del sys.modules["late_settings"]


@pytest.mark.slow
def test_no_clean_start_changes_what_was_set_at_run_time(project, monkeypatch):
    def scaled(values):
        return 2 * values

    changes = {
        "CONFIG": lambda patch: patch.setitem(project.CONFIG["data"], "scale", 100),
        "TABLE": lambda patch: patch.setattr(project, "TABLE", np.ones(3)),
        "NEW": lambda patch: patch.setattr(project, "NEW", "path", raising=False),
        "normalise": lambda patch: patch.setattr(project, "normalise", scaled),
        "BreaksInForks.offset": lambda patch: patch.setattr(project.BreaksInForks, "offset", 1),
        "late_settings.ROOT": lambda patch: patch.setattr("late_settings.ROOT", "/data"),
        "psutil.cpu_count": lambda patch: patch.setattr(psutil, "cpu_count", scaled),
        "default_collate_fn_map": lambda patch: patch.setitem(default_collate_fn_map, set, scaled),
    }
    for name, change in changes.items():
        with monkeypatch.context() as patch:
            change(patch)
            error = MAP.error_from(MAP.make(samples=project.BreaksInForks(24)), WorkerCrashed)
        assert error.signal == "SIGSEGV"
        assert f"{name} has changed since it was imported" in str(error)
        assert 'Policy(start_method="clean")' in str(error)


@pytest.mark.slow
def test_a_clean_worker_does_not_run_the_trainers_exit_hooks(module, tmp_path):
    (cache := tmp_path / "cache").touch()
    source = f"import atexit, os\natexit.register(os.remove, {str(cache)!r})\n"
    project = module(source + "def load(index): return index")
    atexit.unregister(os.remove)
    with DataLoader(Calling(project.load), None, num_workers=1) as loader:
        loader.policy = Policy(start_method="clean")
        assert list(loader) == [0, 1, 2, 3]
    assert cache.exists()


@pytest.mark.slow
def test_asking_for_a_pid_does_not_hold_up_a_clean_start(monkeypatch):
    monkeypatch.setattr("sturdyloader.platform.posix.lifetime.become_launcher", kill)
    with MAP.make(workers=1) as loader:
        batches = iter(loader)
        assert batches._workers[0].pid
        MAP.check_delivers_all(batches)


@front_ends(MAP)
@pytest.mark.slow
def test_a_source_that_crashes_in_every_fork_gets_a_clean_start(front, project, warnings_logged):
    class Part:
        def __reduce__(self):
            pickled_in.append(threading.current_thread())
            return int, ()

    pickled_in, samples = [], project.BreaksInForks(24)
    samples.part = Part()
    with front.make(samples=samples) as loader:
        front.check_delivers_all(front.batches(loader))
        assert pickled_in == [threading.current_thread()]
        if front is MAP:  # a later epoch starts clean at once, but only with the same modules
            restarts = loader.stats().restarts
            front.check_delivers_all(iter(loader))
            assert loader.stats().restarts == restarts
            project.CONFIG["data"]["scale"] = 100
            with pytest.raises(WorkerCrashed, match="CONFIG has changed"):
                list(loader)
    (announcement,) = (line for line in warnings_logged() if "clean interpreter" in line)
    assert "are the same" in announcement


def test_if_no_clean_start_is_possible_it_says_why(project, warnings_logged):
    dataset = project.BreaksInForks(24)
    dataset.lock = multiprocessing.get_context("fork").Lock()
    assert MAP.error_from(MAP.make(samples=dataset), WorkerCrashed).signal == "SIGSEGV"
    assert any("not possible: dataset.lock cannot be sent" in line for line in warnings_logged())


def test_a_launcher_that_dies_at_its_start_is_started_again(tmp_path, monkeypatch):
    accident = Accident(tmp_path, kill, {0}, times=2)
    monkeypatch.setattr("sturdyloader.platform.posix.lifetime.become_launcher", lambda: accident(0))
    assert firsts(DataLoader(Filled(8), num_workers=2)) == list(range(8))
    assert accident.count == 2


GRPC_SERVER = """
    import sys, grpc
    from concurrent.futures import ThreadPoolExecutor

    echo = grpc.stream_stream_rpc_method_handler(lambda requests, context: requests)
    handler = grpc.method_handlers_generic_handler("test", {"Echo": echo})
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    sys.stdin.read()
"""

GRPC_CLIENT = """
    import queue, sys, time
    import grpc, project
    from front_ends import ALL
    from sturdyloader import DataLoader

    channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", [("grpc.enable_http_proxy", 0)])
    channel.subscribe(lambda state: None)  # as Flower does
    call = channel.stream_stream("/test/Echo")
    project.CONFIG["scale"] = 100

    def train():
        time.sleep(0.05 * (epoch % 5))  # whether a fork crashes depends on gRPC's polling
        assert list(DataLoader(project.Scaled(), None, num_workers=2)) == [0, 100, 200, 300]

    for epoch in range(20):
        assert list(call(iter([b"ping"]))) == [b"ping"]
        train()
    requests = queue.Queue()
    replies = call(iter(requests.get, None))
    for epoch, front in enumerate(ALL * 3):
        requests.put(b"ping")
        assert next(replies) == b"ping"
        train()
        front.check(front.make())
    requests.put(None)
    assert list(replies) == []
    channel.close()
"""


@linux_only
@needs("grpc")
@pytest.mark.slow
def test_training_in_a_grpc_client_keeps_its_configuration_and_its_stream(tmp_path):
    project = """
        CONFIG = {"scale": 1}
        class Scaled:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index * CONFIG["scale"]
    """
    write_script(tmp_path, project, "project.py")
    server = [sys.executable, write_script(tmp_path, GRPC_SERVER, "server.py")]
    with started(server, stdin=subprocess.PIPE) as process:
        run_script(tmp_path, GRPC_CLIENT, process.stdout.readline().strip())


MAIN = """
    import collections, sys
    from sturdyloader import DataLoader

    SETTING = "as imported"
    Sample = collections.namedtuple("Sample", "setting extra")

    class Top:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return Sample(SETTING, self.extra())

    def main():
        dataset = Top()
        dataset.extra = Guarded
        for batch in DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn"):
            assert (type(batch), type(batch.extra)) == (Sample, Guarded)
            print(batch.setting)

    if __name__ == "__main__":
        SETTING = "changed"

        class Guarded:
            pass

        main()
"""


@pytest.mark.slow
def test_under_spawn_main_is_imported_as_by_torch_and_its_other_classes_travel(tmp_path):
    assert run_forked_script(tmp_path, MAIN).stdout == "as imported\n" * 2


@pytest.mark.parametrize(
    ("method", "preload"),
    [("spawn", "os"), slow("forkserver", "__main__"), slow("forkserver", "broken")],
)
def test_a_script_without_a_main_guard_is_told_so(method, preload, tmp_path):
    script = f"""
        import multiprocessing
        from sturdyloader import DataLoader
        multiprocessing.set_forkserver_preload([{preload!r}])
        list(DataLoader([1], num_workers=1, multiprocessing_context={method!r}))
    """
    write_script(tmp_path, "raise RuntimeError  # as the script does, if preloaded", "broken.py")
    errors = run_forked_script(tmp_path, script, expect=1, cwd=tmp_path).stderr
    assert "\nsturdyloader.WorkerCrashed: " in errors
    assert "if __name__ == '__main__':" in errors.splitlines()[-1]


CELLS = [
    """
import dataclasses, os, signal, torch
from sturdyloader import DataLoader
from sturdyloader import Policy

@dataclasses.dataclass
class Batch:
    values: torch.Tensor

class NotebookError(Exception):
    pass

class Squares:
    def __len__(self):
        return 9
    def __getitem__(self, index):
        if index == 8:
            raise NotebookError(index)
        return index * SCALE

SCALE = 3

def check(method):
    collate = lambda samples: Batch(torch.tensor(samples))
    policy = Policy(start_method=method)
    with DataLoader(Squares(), num_workers=1, collate_fn=collate, policy=policy) as loader:
        values = []
        try:
            for batch in loader:
                assert type(batch) is Batch
                values += batch.values.tolist()
                if len(values) == 2:
                    os.kill(loader.stats().workers[0].pid, signal.SIGKILL)
        except NotebookError:
            assert values == list(range(0, 24, 3)) and loader.stats().restarts == 1
            print(method, "ok")
""",
    "check('auto')",
    "check('spawn')",
    "check('forkserver')",
]

NOTEBOOK = """
    import ast, sys
    from jupyter_client import KernelManager

    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)
    for cell in ast.literal_eval(sys.argv[1]):
        reply = client.execute_interactive(cell, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
    client.stop_channels()
    manager.shutdown_kernel()
"""


@needs("ipykernel")
@pytest.mark.slow
def test_classes_and_lambdas_from_a_real_notebook_kernel(tmp_path):
    variables = environment(IPYTHONDIR=str(tmp_path), JUPYTER_DATA_DIR=str(tmp_path))
    done = run([sys.executable, write_script(tmp_path, NOTEBOOK), repr(CELLS)], env=variables)
    assert done.stdout.splitlines() == ["auto ok", "spawn ok", "forkserver ok"]
