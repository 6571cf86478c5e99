"""What the bucket keeps, and what it deletes."""

import pytest
from bucket_lab import wait_for_bucket

from cluster import wait_for
from s3_proxy import error
from sync_lab import LARGE, SMALL, save_steps, save_unrelated


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_unrelated(tmp_path_factory.mktemp("dense"), SMALL, 30)


def ids_with_parts(lab):
    return {name.partition(".")[0] for name in lab.parts()}


def numbers(lab):
    return {f["version"]["number"] for f in lab.index()["files"]}


def test_old_versions_go_but_not_a_pinned_one_or_anyone_elses_object(lab, dense):
    strangers = [
        f"{lab.prefix}2/parts/{'1' * 16}.0",
        f"{lab.prefix}/parts/notes.txt",
        f"{lab.prefix}/x",
    ]
    for key in strangers:
        lab.store.put(key, b"mine")
    hub = lab.hub("--max-disk", "500K", "--bucket-grace", 1, steps=dense[:3])
    assert lab.run("pin", 2).stdout == "pinned version 2\n"
    assert "keeps versions 0 to 2" in lab.run("pin", 3, status=1).stderr
    for step in dense[3:]:
        hub.publish(step)
    wait_for(lambda: 3 not in numbers(lab), "retention")
    wait_for(
        lambda: ids_with_parts(lab) == {f["id"] for f in lab.index()["files"]} | {"notes"},
        "the sweep",
    )
    wait_for_bucket(hub, pinned=[2])
    for number in (0, 2, hub.status()["oldest_version"], 29):
        lab.assert_bucket_exports(number, dense[number])
    assert "is not there" in lab.run("export", 3, "-o", lab.folder / "out", status=1).stderr
    lab.run("unpin", 2)
    assert "is not pinned" in lab.run("unpin", 2, status=1).stderr
    wait_for(lambda: 2 not in numbers(lab), "the unpinned version to go")
    assert [lab.store.get(key) for key in strangers] == [b"mine"] * 3
    lab.replace(hub)
    lab.assert_exports(hub, 29, dense[29])


def test_a_reader_has_the_grace_period_through_a_change_of_hub(lab, dense):
    hub = lab.hub("--max-disk", "500K", steps=dense[:4])
    front = lab.new_front()
    front.spoil(lambda r: r.reads_part, front.hold)
    line = ["export", 3, "-o", lab.folder / "out", "--bucket", lab.url]
    reader = lab.start("export", *line, env=lab.environment(front))
    wait_for(lambda: any(r.reads_part for r in front.requests), "the reader")
    for step in dense[4:]:
        hub.publish(step)
    assert "retired_at" in lab.file("delta", 3)
    assert "is not there" in lab.run("pin", 3, status=1).stderr
    abandoned = f"{'2' * 16}.0"
    lab.store.put(f"{lab.prefix}/parts/{abandoned}", b"left by the last hub")
    lab.replace(hub)
    wait_for(lambda: abandoned not in lab.parts(), "the sweep")
    front.heal()
    assert reader.wait() == 0, reader.log


@pytest.mark.slow
def test_a_full_bucket_is_still_swept(lab, dense):
    lab.hub("--max-disk", "500K", "--bucket-grace", 5, steps=dense)
    lab.front.spoil(lambda r: r.method == "PUT", error(507, "XMinioStorageFull"))
    retired = {f["id"] for f in lab.index()["files"] if "retired_at" in f}
    assert retired & ids_with_parts(lab)
    wait_for(lambda: not retired & ids_with_parts(lab), "the sweep")
    lab.assert_bucket_exports("latest", dense[-1])


def test_an_upload_that_fails_leaves_nothing(lab, tmp_path):
    (model,) = save_steps(tmp_path, LARGE | {"c": ("BF16", (4096, 1024))}, 1)
    hub = lab.hub("--bucket-grace", 1)
    link = lab.proxy(hub.port)
    link.up_limit = 6_000_000
    url = link.url(hub.folder / "trainer.url")
    publisher = lab.start("publish", "publish", model, "--hub", url, "--streams", 1)
    wait_for(lab.parts, "a part of a version that is still arriving")
    publisher.kill()
    link.cut()
    wait_for(lambda: not lab.parts(), "the sweep")
    assert lab.index()["files"] == []


def test_a_listing_that_is_wrong_costs_no_file(lab, small):
    def without_objects(request):
        response = request.forward()
        response.body = b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
        return response

    lab.hub("--bucket-grace", 1, steps=small[:3])
    lab.front.spoil(lambda r: "parts%2F" in r.target, without_objects)
    lab.front.requests.clear()
    wait_for(lambda: sum("parts%2F" in r.target for r in lab.front.requests) > 1, "two sweeps")
    assert numbers(lab) == {0, 1, 2}


@pytest.mark.slow
def test_a_sweep_reads_every_page(lab, small):
    for part in range(1100):
        lab.store.put(f"{lab.prefix}/parts/{'3' * 16}.{part}", b"")
    lab.hub()
    wait_for(lambda: not lab.parts(), "the sweep")
