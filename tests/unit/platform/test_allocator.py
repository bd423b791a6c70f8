"""When a worker hands its free memory back."""

from types import SimpleNamespace

import pytest

from sturdyloader.platform import allocator


@pytest.mark.parametrize(("cpu_seconds", "releases"), [(0, 2), (0.02, 1)])
def test_only_cpu_time_puts_off_the_next_count(cpu_seconds, releases, monkeypatch):
    state = SimpleNamespace(now=1.0, cpu=0.0, free=0, released=[])

    def mallinfo():
        state.now, state.cpu = state.now + 0.02, state.cpu + cpu_seconds
        return SimpleNamespace(free=state.free)

    libc = SimpleNamespace(
        mallinfo=mallinfo, mallopt=lambda *_: None, malloc_trim=state.released.append
    )
    clock = SimpleNamespace(monotonic=lambda: state.now, thread_time=lambda: state.cpu)
    monkeypatch.setattr(allocator, "_libc", libc)
    monkeypatch.setattr(allocator, "_is_ours_to_tune", lambda: True)
    monkeypatch.setattr(allocator, "time", clock)
    reuse = allocator.Reuse(True)
    state.free = 80 << 20
    for _ in range(2):
        state.now += 0.1
        reuse.tick(1 << 20)
    assert len(state.released) == releases
