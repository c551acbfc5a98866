"""Compressed keys, narrower dtypes and `CompressedListStorage`."""

import zlib

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, tensorclass

from tensorreplay import (
    CompressedListStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SchemaError,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from tests.helpers import assert_same, lazy_storages, steps
from tests.memory.worlds import assert_twins, frames_held, packed, plain


@tensorclass
class Picture:
    image: torch.Tensor
    title: str


@lazy_storages
@pytest.mark.parametrize("compress", [True, {"big": "lz4"}])
def test_rows_of_changing_entropy_read_back_through_wraparound(kind, compress):
    rb, twin = packed(20, kind=kind, deduplicate=None, compress=compress), plain(20)
    for share in (0.0, 1.0, 0.1, 0.5, 0.0):
        data = steps(13).set("big", torch.randn(13, 500) * (torch.rand(13, 500) < share))
        rb.extend(data), twin.extend(data)
        assert_twins(rb, twin)
        assert frames_held(rb) == len(rb)


def test_compression_saves_memory_and_nbytes_says_so():
    data = torch.zeros(200, 10_000)
    sizes = []
    for storage in (
        LazyTensorStorage(200),
        ListStorage(200),
        LazyTensorStorage(200, compress=True),
    ):
        rb = ReplayBuffer(storage=storage)
        rb.extend(data)
        assert torch.equal(rb.sample(3), data[:3])
        sizes.append(storage.nbytes / data.nbytes)
    assert 1 < sizes[0] < 1.01 and 1 < sizes[1] < 1.01 and sizes[2] < 0.15


def test_a_compressed_key_that_comes_later_is_zeros_in_older_rows():
    rb = packed(deduplicate=None, compress=True)
    rb.add(TensorDict(x=0))
    with pytest.warns(UserWarning, match="new"):
        rb.add(TensorDict(x=1, big=torch.ones(100)))
    rb["other"] = torch.full((2, 100), 2.0)
    assert rb["big"].sum(1).tolist() == [0, 100] and rb[:]["other"].sum() == 400


def test_empty_leaves_and_empty_reads():
    rb = packed(deduplicate=None, compress=["none", "x"])
    rb.extend(TensorDict(none=torch.zeros(2, 0), x=torch.ones(2, 3), batch_size=[2]))
    assert rb[:]["none"].shape == (2, 0) and rb[:0]["x"].shape == (0, 3)


@pytest.mark.parametrize(
    ("dtype", "kept", "refused"),
    [
        (torch.uint8, [0.0, 255.0], [0.5, -1.0, 256.0, torch.nan, torch.inf]),
        (torch.int16, [-(2**15), 2**15 - 1], [2**15, -(2**40)]),
        (torch.bool, [0, 1], [2, -1]),
        (torch.float16, [2048, -1], [2049, 10**6]),
        (torch.float16, [0.5, 65504.0, torch.inf, torch.nan], [7e4, -1e9]),
        (torch.float8_e4m3fn, [0.5, 448.0, torch.nan], [1e3, torch.inf]),
    ],
)
def test_a_narrow_dtype_keeps_what_it_can_hold_and_refuses_the_rest(dtype, kept, refused, device):
    data = TensorDict(x=torch.tensor(kept), batch_size=[len(kept)])
    rb = packed(deduplicate=None, dtypes={"x": dtype}, device=device)
    rb.extend(data)
    for value in refused:
        with pytest.raises(SchemaError, match=r"'x'.*cannot hold"):
            rb.add(TensorDict(x=torch.tensor(value)))
        with pytest.raises(SchemaError, match="cannot hold"):
            rb["x"] = value
    torch.testing.assert_close(rb[:]["x"].cpu(), data["x"], rtol=0, atol=0, equal_nan=True)


def test_floats_are_rounded_and_read_in_the_written_dtype():
    data = steps(100).set("observation", torch.randn(100, 1000, requires_grad=True))
    rb, twin = packed(100, deduplicate=None, dtypes={"observation": torch.bfloat16}), plain(100)
    rb.extend(data), twin.extend(data.set("observation", data["observation"].bfloat16().float()))
    assert_twins(rb, twin)
    assert twin.storage.nbytes - rb.storage.nbytes == 200_000


def test_a_narrowed_storage_can_be_shared_and_refuses_a_large_write_whole():
    rb = packed(3000, deduplicate=None, dtypes={"x": torch.uint8}, buffer={"shared": True})
    data = TensorDict(x=torch.ones(2000, 1000), batch_size=[2000])
    rb.extend(data[:5])
    data["x"][-1] = 0.5
    with pytest.raises(SchemaError):
        rb.extend(data)
    assert_same(rb[:], data[:5])


def test_senseless_dtypes_and_keys_are_refused():
    for dtypes in (torch.half, {"x": "halfling"}, {"x": np.float16}):
        with pytest.raises(TypeError, match="dtypes"):
            LazyTensorStorage(4, dtypes=dtypes)
    with pytest.raises(ValueError, match="one dtype"):
        LazyTensorStorage(4, deduplicate="x", dtypes={"x": "half", ("next", "x"): "uint8"})
    with pytest.raises(ValueError, match="one codec"):
        LazyTensorStorage(4, deduplicate="x", compress={"x": "lz4", ("next", "x"): "zstd"})
    with pytest.raises(ValueError, match="knows the codecs"):
        LazyTensorStorage(4, compress={"x": "gzip"})
    for options in ({"dtypes": {"x": "float64"}}, {"dtypes": {"y": "half"}}, {"compress": "y"}):
        with pytest.raises(SchemaError):
            packed(deduplicate=None, **options).add(TensorDict(x=1.0))


def test_a_compressed_list_reads_as_a_list_does():
    rb, twin = (
        TensorDictPrioritizedReplayBuffer(storage=kind(6), alpha=1, beta=1)
        for kind in (CompressedListStorage, ListStorage)
    )
    data = steps(9).set("half", torch.randn(9, 40).bfloat16())
    for each in (rb, twin):
        each.extend(data[:8]), each.add(data[8])
        each[1] = data[0]
        each["action"] = torch.arange(6)
    assert_twins(rb, twin)
    sample = rb.sample(5)
    assert_same(sample, twin[sample["index"]])
    rb[0]["pixels"].zero_(), rb[0]["action"].add_(1)
    assert_twins(rb, twin)


def test_a_compressed_list_takes_any_object():
    image = torch.zeros(50, 50)
    ragged = LazyStackedTensorDict(TensorDict(x=image), TensorDict(x=image[1:]))
    rows = [
        "text",
        {"a": (image.numpy(), 3)},
        Picture(image, "title"),
        ragged,
        np.array(["a"] * 99),
    ]
    storage = CompressedListStorage(8, compression_level=9)
    ReplayBuffer(storage=storage).extend(rows)
    text, nest, picture, stack, words = storage[:]
    assert text == "text" and nest["a"][1] == 3 and words.tolist() == ["a"] * 99
    assert type(nest["a"][0]) is np.ndarray and np.array_equal(nest["a"][0], image)
    assert picture.title == "title" and torch.equal(picture.image, image)
    assert [len(member["x"]) for member in stack] == [50, 49]
    assert words.nbytes < storage.bytes() < words.nbytes + 200


def test_a_codec_written_for_torchrl_works_alike():
    import torchrl.data

    def compress(tensor):
        return zlib.compress(tensor.numpy().tobytes())

    def decompress(data, metadata):
        flat = torch.frombuffer(bytearray(zlib.decompress(data)), dtype=metadata["dtype"])
        return flat.reshape(metadata["shape"]).to(metadata["device"])

    data = steps(4).select("pixels", "action")
    ours, theirs = (
        kind(4, compression_fn=compress, decompression_fn=decompress)
        for kind in (CompressedListStorage, torchrl.data.CompressedListStorage)
    )
    TensorDictReplayBuffer(storage=ours).extend(data)
    torchrl.data.ReplayBuffer(storage=theirs).extend(data)
    assert_same(torch.stack(ours[:]), torch.stack(theirs[:]))
    assert ours.bytes() == theirs.bytes()
    assert ours.to_bytestream(data["pixels"]) == theirs.to_bytestream(data["pixels"])


def test_a_compressed_list_refuses_half_a_codec_and_a_bad_level():
    with pytest.raises(TypeError, match="both"):
        CompressedListStorage(4, compression_fn=bytes)
    with pytest.raises(ValueError, match="compression_level"):
        CompressedListStorage(4, compression_level=99)
