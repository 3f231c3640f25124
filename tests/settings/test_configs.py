import contextlib
import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_recbench.errors import RecbenchError
from pytest_recbench.settings.configs import config_schema, read_config
from pytest_recbench.settings.layers import combinations, parse_layer
from pytest_recbench.settings.tables import table_specs
from pytest_recbench.settings.torchrec_layout import SECTIONS
from pytest_recbench.settings.vocabulary import Settings, complete

ROOT = Path(__file__).parents[2]
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def read(tmp_path):
    def read(content, name="it.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(tmp_path / name)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "rows: 100_000\r\nsharding: [ROW_WISE, table-wise]\r\nexport: yes\r\n"),
        ("a.yml", "--- # c\nrows: 1e5\nsharding:\n- row-wise\n- Table_Wise\nexport: True"),
        ("a.json", '{\r\n\t"rows": 1e5,"sharding":["row_wise","table_wise"],"export":true}'),
    ],
)
def test_files_work_as_people_save_them(read, name, text, encoding):
    wanted = {"rows": 100_000, "sharding": ["row_wise", "table_wise"], "export": True}
    assert read(text.encode(encoding), name).layer == parse_layer(wanted, "")


def test_anchors_merges_and_paths(read, tmp_path):
    layer = read(
        "tables:\n a: &t {rows: 5, dtype: fp16}\n b: {<<: *t, rows: 6}\n c:\ndata: d"
    ).layer
    specs = table_specs(complete(layer, "cpu"))
    assert [(s.rows, s.dtype) for s in specs] == [(5, "fp16"), (6, "fp16"), (10_000, "fp32")]
    assert layer["data"] == tmp_path / "d"


BOMB = "a: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows: 1\nrows: 2", "line 2: the key 'rows' is given twice"),
        ("tables: {a: {rowz: 1}}", "tables.a=.*unknown key 'rowz': did you mean 'rows'"),
        ("tables: {a: {rows: many}}", "tables.a.rows='many': expected a number"),
        ("optimizer: adagard", "did you mean 'adagrad'"),
        ("tables: 10001", "less than or equal to 10000"),
        ("rows:", "rows has no value"),
        ("", "found none"),
        ("rows: [1", "line 1: "),
        ("rows: !!python/object/apply:os.getpid []", "is not supported"),
        ("a: &a [*a]", "refers to itself"),
        pytest.param(BOMB, "more than the limit of 200,000 values", id="bomb"),
        pytest.param("#" * 2**21, "2,097,152 bytes, and the limit is 1,048,576", id="large"),
        ("RunOption: {}", "did you mean 'RunOptions'"),
        ("RunOptions: {batchsize: 1}", "RunOptions: unknown key 'batchsize': did you mean 'batch_"),
        ("PlannerConfig: {additional_constraints: {tabel_1: {}}}", "did you mean 'table_1'"),
    ],
)
def test_bad_files_are_refused_with_the_place(read, text, message):
    with pytest.raises(RecbenchError, match=f"it.yaml: .*{message}"):
        read(text)


def test_a_duplicate_key_in_json_is_an_error(read):
    with pytest.raises(RecbenchError, match="'rows' is given twice"):
        read('{"rows": 1, "rows": 1}', "it.json")


WORDS = st.sampled_from(
    [
        *Settings.model_fields,
        *SECTIONS,
        *("name", "lr", "model_config", "submodule_kwargs", "additional_tables", "hardware"),
        *("model_name", "additional_constraints", "table_0", "dlrm", "sgd", "fused_params"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 300) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(reusing_the_folder, max_examples=300)
@given(st.dictionaries(WORDS, VALUES, min_size=1, max_size=2), st.booleans())
def test_any_document_is_settings_or_a_clear_error(read, document, as_json):
    with contextlib.suppress(RecbenchError):
        file = read(json.dumps(document), "it.json") if as_json else read(yaml.dump(document))
        assert file.layer.keys() <= Settings.model_fields.keys()
        assert "" not in combinations(file.layer)


@reusing_the_folder
@given(st.binary(max_size=40), st.sampled_from(["it.yaml", "it.json"]))
def test_any_bytes_are_settings_or_a_clear_error(read, content, name):
    with contextlib.suppress(RecbenchError):
        assert read(content, name).layer


def test_scale_shrinks_rows_and_batches_but_not_to_nothing():
    given = {"tables": {"big": {"rows": 10**7}, "small": {"rows": 50}, "usual": {}}, "scale": 1e-3}
    scaled = complete(parse_layer({**given, "batch_size": 16_000}, ""), "cpu")
    assert [spec.rows for spec in table_specs(scaled)] == [10_000, 50, 128]
    assert scaled.batch_size == 16


TORCHREC = """
RunOptions: {world_size: 4, ga_num_steps: 2, num_batches: 9, sharding_type: row_wise}
PipelineConfig: {pipeline: semi, clear_data_dist_inputs: True}
ModelInputConfig: {feature_pooling_avg: 30, power_law_alpha: 1.2}
ModelSelectionConfig:
  model_config:
    submodule_kwargs: {over_arch_out_size: 32, over_arch_hidden_layers: 1, skip_regroup: true}
EmbeddingTablesConfig:
  num_unweighted_features: 102
  num_weighted_features: 0
  additional_tables:
  - - {name: big, embedding_dim: 512, num_embeddings: 1_000_000, data_type: FP16}
  - - {name: scored, embedding_dim: 8, num_embeddings: 10, feature_names: [s]}
  - - {name: dropped}
PlannerConfig:
  hardware: {hbm_cap: 80_000}
  additional_constraints:
    big: {sharding_types: [row_wise], compute_kernels: [fused_uvm_caching]}
ShardingConfig:
  dense_optimizer: Adam
  fused_params: {optimizer: EXACT_ROWWISE_ADAGRAD, learning_rate: 0.5}
RecMetricConfig: {enable_metrics: true, metrics: [ne, auc], num_tasks: 2}
batch_size: 77
"""


def test_torchrecs_layout_is_applied_ignored_or_named_as_unsupported(read):
    file = read(TORCHREC)
    got = complete(file.layer, "cuda")
    assert (got.world_size, got.accumulate, got.batch_size, got.pooling_factor) == (4, 2, 77, 30)
    assert (got.model, got.over_layers, got.regroup) == ("sparsenn", (32, 32), False)
    assert (got.sharding, got.distribution, got.zipf_exponent) == ("table_wise", "zipf", 1.2)
    assert got.pipeline.stored() == {"name": "semi_sync", "clear_data_dist_inputs": True}
    assert got.optimizer.stored() == {"name": "rowwise_adagrad", "lr": 0.5}
    assert (got.dense_optimizer.stored(), got.metrics) == (
        {"name": "adam", "lr": 0.1},
        ("ne", "auc"),
    )
    assert got.planner.hbm_cap == 80_000
    *_, last, big, scored = table_specs(got)
    assert (last.rows, last.dim, scored.weighted, scored.features) == (102_000, 128, True, ("s",))
    assert (big.dtype, big.given.sharding, big.given.kernel) == (
        "fp16",
        "row_wise",
        "fused_uvm_caching",
    )
    assert file.ignored == (
        "RunOptions (num_batches, sharding_type); EmbeddingTablesConfig.additional_tables (2)"
    )
    assert file.unsupported == ["RecMetricConfig.num_tasks: several tasks"]


MANAGED = """
EmbeddingTablesConfig:
  num_unweighted_features: 1
  num_weighted_features: 0
  mc_config:
    total_num_buckets: 10
    eviction_policy_name: SINGLE_TTL_EVICTION
    eviction_config: {single_ttl: 3}
  additional_tables: [[{name: own, mc_config: {mc_type: sort-zch, max_probe: 4}}]]
"""


def test_torchrecs_managed_collisions_are_read_for_all_tables_and_for_one(read):
    file = read(MANAGED)
    hashed, by_sorting = (spec.zch for spec in table_specs(complete(file.layer, "cuda")))
    assert (hashed.name, hashed.buckets, hashed.eviction, hashed.ttl) == ("hashed", 10, "ttl", 3)
    assert (by_sorting.name, by_sorting.interval, file.unsupported) == ("sorted", 1000, [])


def test_all_of_torchrecs_own_files_load(public_data):
    files = {path.stem: read_config(path) for path in public_data.glob("torchrec-configs/*.yml")}
    assert len(files) == 18
    lacking = {name: file.unsupported[0] for name, file in files.items() if file.unsupported}
    expected = {
        "eval_dp_cpu": "'eval-cpu-sparse'",
        "pec_overlap": "'pec'",
        "prefetch_kvzch": "virtual tables",
        "sparse_data_dist_act_stash": "activation stashing",
        "sparse_data_dist_shampoo": "'Shampoo'",
    }
    assert lacking.keys() == expected.keys()
    assert all(feature in lacking[name] for name, feature in expected.items())


def test_the_published_schema_is_current_and_tells_good_files_from_bad():
    schema = config_schema()
    assert json.loads((ROOT / "docs/config.schema.json").read_text()) == schema
    validator = jsonschema.Draft202012Validator(schema)
    validator.check_schema(schema)
    suite = [path.read_text() for path in ROOT.glob("benchmarks/**/bench_*.yaml")]
    assert suite
    for text in [*suite, TORCHREC, "rows: 1e6\ncompile: yes\ntables: {a: {rows: 5}, b: }"]:
        validator.validate(yaml.safe_load(text))
    for text in (
        "rowz: 1",
        "sharding: rows",
        "rows: [many]",
        "optimizer: {rate: 1}",
        "tolerance: 5",
    ):
        assert not validator.is_valid(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("PipelineConfig: {kwargs: {delay_stash: true}}", "PipelineConfig.kwargs.delay_stash"),
        ("RunOptions: {}\nCheckpointing: {every: 5}", "Checkpointing"),
    ],
)
def test_a_feature_of_torchrec_that_we_do_not_know_is_unsupported_by_name(read, text, name):
    assert [line.partition(":")[0] for line in read(text).unsupported] == [name]
