"""Each cloud's protocol, against a metadata server on loopback."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raywatch.cloud import aws, azure, gce
from raywatch.cloud.metadata import MetadataError
from raywatch.cloud.notice import Notice
from testbed import wait_until
from testbed.metadata import azure_event

SOURCES = {"gce": lambda host: gce.sources(host, 120)[0], "aws": aws.SpotInterruption, "azure": azure.ScheduledEvents}


@pytest.mark.parametrize("cloud", SOURCES)
def test_a_notice_carries_the_time_of_the_end(cloud, server, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    try:
        source = SOURCES[cloud](server.host)
        assert source.poll() is None
        before = time.time()
        server.preempt(120)
        assert before + 119 <= source.poll().ends_at <= time.time() + 120
    finally:
        monkeypatch.undo()
        time.tzset()


@pytest.mark.parametrize(("left_s", "expected_s"), [(3600, 3590), (120, 110), (30, 22.5), (0, 0), (-50, 0)])
def test_the_deadline_comes_safely_before_the_end(left_s, expected_s):
    assert Notice("", 1000 + left_s).deadline(1000) == 1000 + expected_s


def test_gce_holds_one_request_until_the_value_changes(server):
    source = SOURCES["gce"](server.host)
    source.poll()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(source.poll)
        wait_until(lambda: len(server.requests) == 2, 60, "the second request")
        server.preempt()
        assert held.result(60)
    first, second = server.requests
    assert "last_etag=0&" in first and "last_etag=0&" not in second and "wait_for_change=true" in second


def test_gce_answering_an_expired_wait_is_no_notice(server, monkeypatch):
    monkeypatch.setattr(gce, "_HOLD_S", 1)
    source = SOURCES["gce"](server.host)
    assert source.poll() is None and source.poll() is None


def test_gce_notice_from_before_the_watch_leaves_no_time(server):
    server.preempt()
    assert SOURCES["gce"](server.host).poll().ends_at <= time.time()


def test_gce_notice_during_an_outage_counts_from_the_last_all_clear(server):
    source = SOURCES["gce"](server.host)
    before = time.time()
    source.poll()
    clear_at = time.time()
    server.mishaps.append((503, ""))
    with pytest.raises(MetadataError, match="503"):
        source.poll()
    server.preempt()
    assert before + 120 <= source.poll().ends_at <= clear_at + 120


def test_gce_maintenance_is_a_notice_only_if_it_stops_the_vm(server):
    source = gce.sources(server.host, 120)[1]
    server.set_gce("maintenance-event", "MIGRATE_ON_HOST_MAINTENANCE")
    assert source.poll() is None
    server.set_gce("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
    before = time.time()
    assert source.poll().ends_at >= before + 3600


@pytest.mark.parametrize(
    "event",
    [{"action": "hibernate", "time": "2999-01-01T00:00:00Z"}, {"action": "stop", "time": "soon"}, {"action": "stop"}],
)
def test_aws_notice_without_a_lead_leaves_no_time(event, server):
    server.aws_action = event
    notice = aws.SpotInterruption(server.host).poll()
    assert event["action"] in notice.reason and notice.ends_at <= time.time()


def test_aws_without_a_token_service_is_an_error_and_not_an_all_clear(server):
    server.mishaps.append((404, ""))
    with pytest.raises(MetadataError, match="api/token"):
        aws.SpotInterruption(server.host).poll()


def test_azure_heeds_only_the_eviction_of_this_vm(server):
    source = azure.ScheduledEvents(server.host)
    server.azure_events += [azure_event(vm="spot-vm-10"), azure_event(kind="Freeze")]
    assert source.poll() is None
    server.azure_events.append(azure_event(vm="SPOT-VM-1"))
    assert source.poll().ends_at <= time.time()


def test_an_oversized_reply_is_refused(server):
    server.mishaps.append((200, "x" * (2**20 + 1)))
    with pytest.raises(MetadataError, match="1 MiB"):
        SOURCES["gce"](server.host).poll()
