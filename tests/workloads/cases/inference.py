import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from parity import SMALL

from pytest_recbench.workloads.torchrec import compiling, inference
from pytest_recbench.workloads.torchrec.data import make_batches

pytestmark = [SMALL, pytest.mark.recbench(world_size=1)]
settings = pytest.mark.recbench
CPU = torch.device("cpu")


@settings(quantize=["fp16", "int8", "int4", "int2"], model="ebc", embedding_dim=64, rows=1000)
def test_quantized(recbench, batches, infer_step):
    precision = recbench.settings.quantize
    (kernel,) = [
        module
        for module in infer_step.model.modules()
        if isinstance(module, IntNBitTableBatchedEmbeddingBagsCodegen)
    ]
    assert {spec[3].value for spec in kernel.embedding_specs} == {precision}
    exact = inference.float_model(recbench.settings, CPU)
    largest = max(weight.abs().max().item() for weight in exact.parameters())
    # Each id is off by at most half a step, and by the rounding of its row's fp16 scale and bias.
    half_step = 0 if precision == "fp16" else largest / (2 ** int(precision[3:]) - 1)
    bound = recbench.settings.pooling_factor * (half_step + largest * 2**-9)
    features = batches[0].sparse_features
    error = (infer_step.model.bags(features).values() - exact.bags(features).values()).abs().max()
    assert bound / 50 < error <= bound
    recbench(infer_step)


@settings(model=["dlrm", "dlrm_dcn", "deepfm", "sparsenn", "ec"])
def test_models(recbench, batches, infer_step):
    exact = inference.float_model(recbench.settings, CPU)
    torch.testing.assert_close(infer_step(), exact(batches[0]), atol=0.01, rtol=0)


def tables_of(state):
    return {
        name.rpartition("embedding_bags.")[2]: (tuple(weight.shape), weight.dtype)
        for name, weight in state.items()
        if "embedding_bags." in name
    }


def check_export(recbench, infer_step):
    eager = inference.quantized(
        inference.float_model(recbench.settings, CPU), recbench.settings.quantize
    )
    assert isinstance(infer_step.model, torch.fx.GraphModule)
    assert tables_of(infer_step.model.state_dict()) == tables_of(eager.state_dict())
    assert "table_2.weight" in tables_of(eager.state_dict())
    for size in (1, 5, 64):
        other = recbench.settings._settings.model_copy(update={"batch_size": size})
        batch = make_batches(other, rank=7)[0]
        with torch.no_grad():
            assert torch.equal(infer_step.model(*compiling.as_tensors(batch)), eager(batch))


@settings(export=[True, "meta"], quantize=["fp16", "int8", "int4", "int2"], bag_lengths="ragged")
def test_export(recbench, infer_step):
    check_export(recbench, infer_step)
    recbench(infer_step)


@settings(export=True, model=["dlrm_dcn", "deepfm"])
def test_export_models(recbench, infer_step):
    check_export(recbench, infer_step)


@settings(export=True, model=["sparsenn", "ebc"], weighted_tables=1)
def test_export_weighted(recbench, infer_step):
    check_export(recbench, infer_step)


@pytest.fixture
def export_fails_once(monkeypatch):
    errors = [RuntimeError("We found a fake tensor in the exported program constant's list")]
    export = torch.export.export

    def flaky(*args, **kwargs):
        if errors:
            raise errors.pop()
        return export(*args, **kwargs)

    monkeypatch.setattr(torch.export, "export", flaky)


@settings(export=True, model="ebc")
def test_export_is_tried_again(export_fails_once, recbench, infer_step):
    assert isinstance(infer_step.model, torch.fx.GraphModule)


@settings(export="meta", model="ec", bag_lengths="ragged")
def test_export_that_would_be_wrong(infer_step):
    pass


@settings(export=True, model="sparsenn_preproc", weighted_tables=1)
def test_export_refused(infer_step):
    pass


@settings(sharding="row_wise")
def test_sharded(infer_step):
    pass
