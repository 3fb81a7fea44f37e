import subprocess
import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from persistence import Defer, Permanent, Worker
from persistence.integrations.otel import instrument
from tests.helpers import DAY, MINUTE, PRIVATE, Each, only_sqlite


@pytest.fixture
def spans(store):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    for _ in "12":  # The second changes nothing.
        instrument(store, tracer_provider=provider)
    return exporter.get_finished_spans


def fail(_):
    raise ValueError(PRIVATE)


async def test_each_kind_of_unit_gives_a_span_without_content(store, spans, engine):
    with store.unit_of_work() as uow:
        uow.state.set("k", PRIVATE)
    with engine.begin() as connection, store.join(connection), store.read():
        pass
    assert await store.aread(lambda uow: uow.state.get("k")) == PRIVATE
    with pytest.raises(ValueError):
        store.run(fail)
    with pytest.raises(ValueError):
        await store.arun(fail)
    found = [(span.name.removeprefix("persistence."), span.attributes.get("error.type")) for span in spans()]
    assert found == [(name, None) for name in ("unit_of_work", "read", "join", "aread")] + [
        (name, "ValueError") for name in ("run", "arun")
    ]
    assert PRIVATE not in "".join(span.to_json() for span in spans())


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_handler_runs_inside_a_span(store, spans, is_async):
    def handler(claim):
        store.run(lambda uow: None)
        if claim.payload != "fine":
            raise Defer(DAY) if claim.payload == "later" else Permanent(PRIVATE)

    async def async_handler(claim):
        handler(claim)

    receipts = Each(store, "outbox").enqueue_many([(f"{PRIVATE} {one}", one) for one in ("fine", "later", "never")])
    await Worker(store, "outbox", async_handler if is_async else handler, maintain_every=None).run(until_idle=True)
    handled = {span.attributes["messaging.message.id"]: span for span in spans() if span.name == "persistence.handle"}
    assert [handled[receipt.id].status.is_ok for receipt in receipts] == [True, True, False]
    assert {span.parent.span_id for span in spans() if span.parent} == {one.context.span_id for one in handled.values()}
    assert PRIVATE not in "".join(span.to_json() for span in spans())


def test_queues_give_depth_age_and_dead_letters(store, open_store, clock, tmp_path):
    reader, outbox = InMemoryMetricReader(), Each(store, "outbox")
    provider, other = MeterProvider([reader]), open_store(tmp_path / "other.db")
    instrument(other, meter_provider=provider), instrument(store, meter_provider=provider)
    other.close()
    outbox.enqueue_many([("a", 1), ("a", 2), ("a", 3)]), outbox.fail(outbox.claim()[0], "no", permanent=True)
    clock.advance(MINUTE)
    assert {
        metric.name: {point.attributes["messaging.destination.name"]: point.value for point in metric.data.data_points}
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    } == {
        f"persistence.queue.{name}": {"outbox": value, "inbox": 0, "shards": 0}
        for name, value in {"depth": 2, "oldest_age": 60, "dead_letters": 1}.items()
    }
    provider.shutdown()


@only_sqlite
def test_it_costs_nothing_where_it_is_off(spans, open_store):
    Each(open_store(), "state").next("n")
    code = "import sys, persistence.cli; sys.exit('opentelemetry' in sys.modules)"
    assert spans() == () and subprocess.run([sys.executable, "-c", code]).returncode == 0
