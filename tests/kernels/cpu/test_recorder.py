"""What the recorder does for a model that it has never seen."""

from types import SimpleNamespace

import pytest
import torch

from rankguard.kernels.cpu import recorder
from rankguard.kernels.cpu.backend import CpuBackend
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.kernels.ops import ResidualUpdate
from rankguard.kernels.reference_backend import ReferenceBackend, ReferencePacking
from tests.kernels.harness import (
    SingleRankCollectives,
    make_batch,
    make_deployment,
    nan_cache,
    random_decoder,
    shuffled_block_tables,
)


def record(deployment, model):
    return recorder.Recorder(deployment, 0, model, nan_cache(deployment, 0))


@pytest.mark.parametrize("sizes", [{}, {"ranks": 3}, {"head_dim": 64}, {"intermediate": 1000}, {"layers": 20}])
def test_buffers_take_no_more_than_one_layers_values(monkeypatch, sizes):
    taken, allocate = [], recorder.workspace
    monkeypatch.setattr(recorder, "workspace", lambda size: taken.append(size) or allocate(size))
    deployment = make_deployment(**sizes)
    record(deployment, random_decoder(deployment, 0, CpuPacking("float32")))
    shape, shard = deployment.shape, deployment.shards[0]
    row = 3 * shape.hidden + 2 * (shard.heads.size + shard.kv_heads.size) * shape.head_dim + shard.columns.size
    assert 0 < sum(taken) <= deployment.max_step_tokens * row + deployment.max_logit_rows * shard.vocab.size


def test_a_value_keeps_its_buffer_until_its_last_use():
    def side_by_side(decoder):
        """Every sublayer reads the embedding, so all their results are alive at once."""

        def forward(ops, ranks):
            starts = [ops.embed(decoder.embedding) for _ in decoder.sublayers]
            pairs = zip(decoder.sublayers, starts, strict=True)
            results = [
                each.block.forward(ops, ops.add_and_norm(*start, ResidualUpdate(), each.norm)) for each, start in pairs
            ]
            for result in results[:-1]:
                ops.add_and_norm(starts[0][0], result, ResidualUpdate(), decoder.final_norm)
            x = ops.add_and_norm(starts[0][0], results[-1], ResidualUpdate(), decoder.final_norm, logit_rows_only=True)
            return ranks.gather_logits(ops.linear(x, decoder.head))

        return SimpleNamespace(forward=forward)

    deployment = make_deployment()
    cpu, reference = (side_by_side(random_decoder(deployment, 0, p("float32"))) for p in (CpuPacking, ReferencePacking))
    batch = make_batch(deployment, [(0, 0, 40), (1, 0, 3)], shuffled_block_tables(deployment))
    backend = CpuBackend(deployment, 0, cpu, nan_cache(deployment, 0), threads=2)
    expected = ReferenceBackend(deployment, 0, reference, nan_cache(deployment, 0)).forward(
        batch, SingleRankCollectives()
    )
    torch.testing.assert_close(backend.forward(batch, SingleRankCollectives()), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda ops, x, mlp: [ops.linear(x, mlp.gate_up) for _ in range(2)], "overwritten"),
        (lambda ops, x, mlp: ops.linear(x, mlp.down), "does not take 96 columns"),
        (lambda ops, x, mlp: ops.all_reduce(ops.linear(x, mlp.gate_up)), "no room for rows of 160"),
    ],
)
def test_what_would_corrupt_memory_is_refused_while_recording(misuse, cause):
    deployment = make_deployment()
    decoder = random_decoder(deployment, 0, CpuPacking("float32"))
    model = SimpleNamespace(
        forward=lambda ops, _: misuse(ops, ops.embed(decoder.embedding)[1], decoder.sublayers[1].block)
    )
    with pytest.raises(ValueError, match=cause):
        record(deployment, model)
