import threading

import pytest

import kernel_pool as kp
from kernel_pool.pool.eviction import HALF_LIFE, Attention
from support import PATIENCE, succeeds, wait_for


def test_attention_fades_with_disuse_and_more_slowly_for_relatives():
    now = 0
    attention = Attention(lambda: now)
    lineages = {"root": "r", "cousin": "rxy", "sibling": "rs", "stranger": "z", "active": "ra"}
    for name, lineage in lineages.items():
        attention.add(name, lineage)
    attention.touch("stranger")
    attention.touch("active")
    assert attention.least(["stranger", "cousin"]) == "cousin"
    now, order = 4 * HALF_LIFE, []
    while lineages:
        order.append(attention.least(lineages))
        del lineages[order[-1]]
    assert order == ["stranger", "cousin", "sibling", "root", "active"]


@pytest.mark.quick
def test_a_full_pool_evicts_the_least_used_and_says_so():
    with kp.Pool(warm=0, max_sessions=2, evict=True) as pool:
        often, seldom = pool.session(name="often"), pool.session(name="seldom")
        for session in (often, often, often, seldom):
            succeeds(session, "x = 1")
        branch = often.fork()
        assert seldom.closed and not often.closed and pool.stats().evictions == 1
        with pytest.raises(kp.Evicted, match=r"'seldom' was evicted.*all 2 places.*pin it"):
            seldom.run("x")
        branch.close()
        result = pool.session(name="seldom").run("x")
        assert result.state_lost and "earlier session of this name was evicted" in result.message


def test_pinned_busy_and_attached_sessions_stay():
    with kp.Pool(warm=0, max_sessions=3, evict=True) as pool, pool.session() as attached:
        pinned, busy, began = pool.session(), pool.session(), threading.Event()
        pinned.pin()
        for session in (attached, pinned):
            succeeds(session, "1")
        code = "import time; print(); time.sleep(600)"
        thread = threading.Thread(target=lambda: busy.run(code, on_output=lambda _: began.set()))
        thread.start()
        assert began.wait(PATIENCE)
        with pytest.raises(kp.PoolBusy):
            pool.session(timeout=0.3)
        busy.interrupt()
        thread.join()
        pool.session()
        assert [each.closed for each in (attached, pinned, busy)] == [False, False, True]


def test_memory_pressure_evicts_all_but_the_active_session():
    with kp.Pool(warm=0, evict=True, max_memory_mb=200) as pool:
        old, active = pool.session(), pool.session()
        succeeds(old, "data = b'x' * (100 << 20)")
        succeeds(active, "data = b'x' * (250 << 20)")
        wait_for(lambda: old.closed)
        with pytest.raises(kp.Evicted, match="raise max_memory_mb"):
            old.get("data")
        succeeds(active, "len(data)")


def test_nothing_is_evicted_unasked():
    with pytest.raises(kp.InvalidRequest, match="evict=True"):
        kp.Pool(max_memory_mb=100)
    with kp.Pool(warm=0, max_sessions=1) as pool:
        session = pool.session()
        with pytest.raises(kp.PoolBusy):
            session.fork(timeout=0)
        succeeds(session, "1")
