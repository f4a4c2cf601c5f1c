import asyncio
import time

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from api.hosted import host
from api.toy_policies import linear
from policyserve.api import metrics
from policyserve.serving.local_fleet import LocalFleet
from policyserve.serving.metrics.totals import Ledger
from serving.servers import total


class Store(dict):
    put = dict.__setitem__

    def delete(self, key):
        self.pop(key, None)

    def list(self, prefix):
        return [key for key in self if key.startswith(prefix)]


def replica(requests):
    meter = metrics.Meter(policy="a")
    meter.count(metrics.REQUESTS, requests, outcome="ok")
    meter.set(metrics.REPLICAS, 1, version="v")
    return meter.samples()


def rendered(samples):
    return asyncio.run(metrics.render(samples.items()))


def exposed(ledger, running, name):
    return total(rendered(ledger.totals(running)), name, policy="a")


@given(st.lists(st.lists(st.integers(1, 5000)), min_size=1, max_size=4))
def test_histograms_add_up_over_replicas(replicas):
    ledger = Ledger(Store())
    for name, sizes in enumerate(replicas):
        meter = metrics.Meter(policy="a")
        histogram = meter.histogram(metrics.BATCH_SIZE)
        for size in sizes:
            histogram.observe(size)
        ledger.report(str(name), meter.samples())
    text, sizes = rendered(ledger.totals(())), [s for r in replicas for s in r]
    assert "# TYPE policyserve_batch_size histogram" in text
    assert total(text, "policyserve_batch_size_sum") == sum(sizes)
    assert total(text, "policyserve_batch_size_bucket", le="+Inf") == len(sizes)
    for edge in (1, 2, 64, 4096):
        within = total(text, "policyserve_batch_size_bucket", le=f"{edge}.0")
        assert within == sum(size <= edge for size in sizes)


def test_a_replica_that_is_gone_keeps_its_counts_and_loses_its_gauges():
    ledger = Ledger(Store())
    ledger.report("gone", replica(3))
    ledger.report("here", replica(1))
    ledger.report("here", replica(4))
    assert exposed(ledger, {"here"}, "policyserve_requests_total") == 7
    assert exposed(ledger, {"here"}, "policyserve_policy_replicas") == 1


def test_replica_churn_does_not_grow_the_store_or_change_the_totals(monkeypatch):
    store, now = Store(), time.time()
    ledger = Ledger(store)
    ledger.report("idle", replica(1000))
    for hour in range(1, 30):
        ledger.report(f"replica-{hour}", replica(1))
        monkeypatch.setattr(time, "time", lambda hour=hour: now + 3600 * hour)
        ledger.retire({"idle"})
        assert exposed(ledger, {"idle"}, "policyserve_requests_total") == 1000 + hour
    assert len(store) == 3
    assert exposed(ledger, {"idle"}, "policyserve_policy_replicas") == 1


@given(st.text(st.sampled_from('a"\\n\n{},= é')), st.floats(allow_nan=False))
def test_prometheus_own_parser_reads_back_any_label_and_value(label, value):
    meter = metrics.Meter(policy=label)
    meter.set(metrics.LOG_QUEUE, value)
    [family] = text_string_to_metric_families(rendered(meter.samples()))
    assert (family.name, family.type) == ("policyserve_log_queue_bytes", "gauge")
    assert [(it.labels, it.value) for it in family.samples] == [({"policy": label}, value)]


def policy(name, requests):
    meter = metrics.Meter(policy=name)
    meter.count(metrics.REQUESTS, requests, outcome="ok")
    return host(name, linear(), meter=meter)


def test_a_scrape_lets_other_work_in_and_an_update_meanwhile_changes_no_count():
    hosted = {f"p{i:02}": policy(f"p{i:02}", 5) for i in range(40)}

    async def scenario():
        fleet, turns = LocalFleet(), 0
        await fleet.switch(hosted, {})
        scrape = asyncio.create_task(fleet.metrics())
        while not scrape.done():
            await asyncio.sleep(0)
            await fleet.switch(hosted | {"p39": policy("p39", 0)}, {})
            turns += 1
        await fleet.close()
        return scrape.result(), turns

    text, turns = asyncio.run(scenario())
    assert turns >= text.count("\n") // 300 > 5
    assert total(text, "policyserve_requests_total") == 200
    assert text.count("# TYPE policyserve_requests_total") == 1
