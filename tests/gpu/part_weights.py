"""Reading weights from the device. Each case is compared with the same weights read on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import command
import sparrowrl
import tiny
from pieces import assemble, assert_same, read
from sparrowrl._weights import Reader
from sparrowrl._weights.held import HeldWeights
from sparrowrl._weights.staging import BUFFERS, PIECE_ELEMENTS

# More than the buffers hold together, and not a whole number of them.
LARGE = (2 * BUFFERS + 1) * PIECE_ELEMENTS + 2


def served(weights, dtype=None, reader=None):
    return assemble(*read(reader or Reader(), weights, dtype))


def served_behind(held):
    """On a thread of its own, as the publisher reads it."""
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(lambda: [(n, at, v.clone()) for n, at, v in held.pieces()])
    return assemble(held.table, reading.result())


def stall_the_stream():
    """Keeps what is queued next waiting for far longer than a copy takes."""
    torch.cuda._sleep(500_000_000)


@pytest.mark.cuda
@pytest.mark.parametrize("quantize", ["fp8", "int8"])
def test_quantizing_gives_the_bits_that_the_cpu_does(quantize):
    rows = torch.randn(5000, 1000) * torch.rand(5000, 1)
    rows[0], rows[1, 0] = 0, torch.nan
    on_cpu, on_gpu = (
        assemble(*read(Reader(), {"layers.0.up_proj.weight": rows.to(at)}, quantize=quantize))
        for at in ("cpu", "cuda")
    )
    assert all(
        torch.equal(on_cpu[n].view(torch.uint8), on_gpu[n].view(torch.uint8)) for n in on_cpu
    )


def test_any_dtype_layout_and_device_is_read_exactly():
    large = torch.randn(LARGE)
    weights = {
        "large": large,
        "transposed": large.view(2, -1).T,
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 4),
        "indices": torch.arange(PIECE_ELEMENTS + 1),
        "flags": torch.tensor([True, False, True]),
    }
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    spread = {f"{name} {at}": each.to(at) for name, each in weights.items() for at in devices}
    expected = served(weights, torch.bfloat16)
    expected = {key: expected[key.split()[0]] for key in spread}
    assert_same(served(spread, torch.bfloat16), expected)
    assert_same(served_behind(HeldWeights(spread, torch.bfloat16, None)), expected)


def test_every_bf16_pattern_survives(device):
    patterns = torch.arange(-(2**15), 2**15).short()
    found = served({"w": patterns.view(torch.bfloat16).to(device)})["w"]
    assert torch.equal(found.view(torch.int16), patterns)


@pytest.mark.cuda
def test_pieces_are_pinned_and_no_second_model_is_made():
    weights = {f"w{index}": torch.randn(LARGE, device="cuda") for index in range(4)}
    torch.cuda.reset_peak_memory_stats()
    with Reader().open(weights, torch.bfloat16) as opened:
        buffers = {(values.is_pinned(), values.data_ptr()) for *_, values in opened.pieces()}
    assert [pinned for pinned, _ in buffers] == [True] * BUFFERS
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= 2 * PIECE_ELEMENTS * torch.bfloat16.itemsize


@pytest.mark.cuda
@pytest.mark.parametrize("same_stream", [True, False])
def test_it_waits_for_a_step_that_is_still_queued(same_stream):
    weight = torch.zeros(LARGE, device="cuda")
    # Pinning memory and loading a kernel wait for the GPU, which would hide a missing wait.
    served({"w": weight.fill_(0)}, torch.bfloat16)
    with torch.cuda.stream(torch.cuda.current_stream() if same_stream else torch.cuda.Stream()):
        stall_the_stream()
        weight.fill_(1)
    assert served({"w": weight}, torch.bfloat16)["w"].eq(1).all()


@pytest.mark.cuda
def test_a_read_behind_follows_the_step_and_does_not_wait_for_the_next_passes():
    weight = torch.zeros(LARGE, device="cuda")
    # Pinning memory and loading a kernel wait for the GPU, so have that done.
    served_behind(HeldWeights({"w": weight.fill_(0)}, torch.bfloat16, None))
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_the_stream()
        weight.fill_(1)
    held = HeldWeights({"w": weight}, torch.bfloat16, None)
    for _ in range(30):
        stall_the_stream()
    found = served_behind(held)
    assert not torch.cuda.current_stream().query(), "the read waited for the passes' stream"
    assert found["w"].eq(1).all()


@pytest.mark.cuda
def test_a_read_behind_makes_no_second_model():
    weights = {f"w{index}": torch.randn(LARGE, device="cuda") for index in range(4)}
    torch.cuda.reset_peak_memory_stats()
    served_behind(HeldWeights(weights, torch.bfloat16, None))
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= 3 * PIECE_ELEMENTS * torch.float32.itemsize


def test_a_change_during_a_read_behind_is_an_error(device):
    weight = torch.randn(PIECE_ELEMENTS + 1, device=device)
    held = HeldWeights({"w": weight}, torch.bfloat16, None)
    weight.data[7] += 1
    if weight.is_cuda:
        torch.cuda.synchronize()
    with pytest.raises(sparrowrl.InvalidError, match="w changed"):
        served_behind(held)


@pytest.mark.cuda
@pytest.mark.parametrize("stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_an_iterator_may_reuse_its_buffer(stream):
    def pairs():
        buffer = torch.empty(PIECE_ELEMENTS + 1, device="cuda")
        for index in range(4):
            stall_the_stream()
            yield str(index), buffer.fill_(index)

    reader = Reader()
    for _ in range(2):
        with torch.cuda.stream(stream()):
            found = served(pairs(), torch.bfloat16, reader)
        assert [each.unique().tolist() for each in found.values()] == [[0], [1], [2], [3]]


@pytest.mark.cuda
def test_an_iterator_may_free_what_it_made_on_another_stream():
    side = torch.cuda.Stream()

    def make(index):
        with torch.cuda.stream(side):
            tensor = torch.full((1024,), index, device="cuda")
        side.synchronize()
        stall_the_stream()
        return tensor

    reader = Reader()
    for _ in range(2):
        found = served(((str(index), make(index)) for index in range(6)), reader=reader)
        assert [each.unique().item() for each in found.values()] == list(range(6))


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_has_the_digest_of_its_checkpoint(lora, hub, device, tmp_path):
    model = tiny.make_model("qwen3_moe")
    model = (tiny.add_lora(model) if lora else model).to(device)
    with sparrowrl.Publisher(hub.trainer_url) as publisher:
        for _ in range(2):
            tiny.save(model, tmp_path / "saved")
            publisher.publish(model)
            # The weights are free to change as soon as it returns.
            for parameter in model.parameters():
                parameter.data += 1e-4
            assert publisher.wait().digest == command.digest(tmp_path / "saved")


@pytest.fixture
def world_of_one(device):
    backend = {"cuda": "nccl", "cpu": "gloo"}[device]
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    "offload", [OffloadPolicy, pytest.param(CPUOffloadPolicy, marks=pytest.mark.cuda)]
)
def test_a_model_under_fsdp2_is_read_exactly(offload, world_of_one, device, tmp_path):
    model = tiny.add_lora(tiny.make_model("qwen3_moe"))
    saved = tiny.save(model.to(device) if offload is OffloadPolicy else model, tmp_path)
    assert_same(served(fully_shard(model, offload_policy=offload())), saved)
    held, tokens = HeldWeights(model, None, None), torch.arange(8, device=device)[None]
    model(tokens, labels=tokens).loss.backward()
    assert_same(served_behind(held), saved)


def test_it_reads_what_a_collective_has_gathered(world_of_one, device):
    """With one rank FSDP2 skips its collectives, so nothing else starts NCCL."""
    shard = torch.randn(PIECE_ELEMENTS + 1)
    gathered = torch.zeros_like(shard, device=device)
    distributed.all_gather_into_tensor(gathered, shard.to(device))
    assert_same(served({"w": gathered}), {"w": shard})
