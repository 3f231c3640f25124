"""Translate the YAML layout of TorchRec's benchmark_train_pipeline.py into settings.

A key that is left out gets the default that it has in TorchRec.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import Field

from pytest_recbench.settings import choices, groups
from pytest_recbench.settings.documents import Section, Translation
from pytest_recbench.settings.values import Amount, Count, Share, Sizes, Whole
from pytest_recbench.settings.vocabulary import MAX_TABLES

_TableCount = Annotated[Whole, Field(le=MAX_TABLES)]
Tables = dict[str, dict[str, Any]]
_UNREAD_ZCH_KEYS = (
    *("output_segments", "start_bucket", "end_bucket", "tb_logging_frequency"),
    *("eviction_policy", "eviction_interval"),
)
"""TorchRec's benchmark accepts these, and does not pass them on."""
Values = dict[str, Any]
_MODELS = {
    "test_sparse_nn": "sparsenn",
    "mixed_embedding": "sparsenn_mixed",
    "test_model_with_preproc": "sparsenn_preproc",
    "dlrm": "dlrm",
    "deepfm": "deepfm",
}
# How long to measure, what to write, and where to wait are recbench's to decide.
_HARNESS_KEYS = (
    *("name", "test_name", "num_batches", "num_benchmarks", "num_profiles", "num_iters"),
    *("profile_dir", "export_stacks", "all_rank_traces", "memory_snapshot", "profile_all_threads"),
    *("loglevel", "debug_mode", "output_json", "pre_gpu_load", "sync_fwd", "sync_batch"),
    *("device_type", "expandable_segments", "local_world_size"),
    *("topology_domain_multiple", "topology_domain_max_group_count"),
)


def read_tables(section: Section, values: dict[str, Any]) -> None:
    values["embedding_dim"] = section.take("embedding_feature_dim", Count, 128)
    values["dtype"] = section.supported("table_data_type", choices.DataType, "fp32")
    rows = values["rows"] = section.take("base_row_size", Count, 100_000)
    if zch := _managed_collisions(section):
        values["zch"] = zch
    _refuse_special_tables(section)
    lists = section.take("additional_tables", list[list[dict[str, Any]]], [])
    tables: Tables = {}
    for number, (prefix, kind) in enumerate((("", "unweighted"), ("weighted_", "weighted"))):
        for index in range(section.take(f"num_{kind}_features", _TableCount, 100)):
            tables[f"{prefix}table_{index}"] = {
                "rows": rows * (index + 1) // 100 if index >= 100 else None,
                "features": [f"{prefix}feature_{index}"],
                "weighted": bool(prefix),
            }
        for index, content in enumerate(lists[number] if number < len(lists) else []):
            with section.section(f"additional_tables[{number}][{index}]", content) as table:
                _add_table(table, tables, weighted=bool(prefix))
    for number, content in enumerate(lists[2:], start=2):  # TorchRec builds these, and drops them
        section.section("additional_tables", {str(number): content}).ignore([str(number)])
    values["tables"] = tables


def _add_table(table: Section, tables: Tables, *, weighted: bool) -> None:
    name = table.take("name", str)
    if name is None or name in tables:
        raise table.error("name", "each table needs a name of its own")
    sequence = table.take("config_class", str) == "EmbeddingConfig"
    tables[name] = {
        "rows": table.take("num_embeddings", Count),
        "embedding_dim": table.take("embedding_dim", Count),
        "dtype": table.supported("data_type", choices.DataType),
        "pooling": table.take("pooling", choices.Pooling, "none" if sequence else None),
        "features": table.take("feature_names", list[str]),
        "weighted": weighted,
        "zch": _managed_collisions(table),
    }
    _refuse_special_tables(table)
    table.lacks("location", "virtual tables")
    table.lacks("virtual_table_eviction_policy", "virtual tables")


def _managed_collisions(section: Section) -> dict[str, Any] | None:
    with section.section("mc_config") as config:
        if not config.keys():
            return None
        config.lacks("input_hash_size", "hashing of ids before they are mapped", Whole, 0)
        config.ignore(_UNREAD_ZCH_KEYS)
        # TorchRec's batches have no more ids than rows.
        zch = {"name": config.take("mc_type", choices.ZchName, "hashed"), "ids_per_row": 1}
        if zch["name"] == "hashed":
            return zch | _hashed_options(config)
        config.ignore(
            sorted(set(config.keys()) - {"mc_type", "input_hash_size", *_UNREAD_ZCH_KEYS})
        )
        return zch | {"eviction": "distance_lfu", "interval": 1000}  # TorchRec hard-codes both.


def _hashed_options(config: Section) -> dict[str, Any]:
    config.lacks("disable_fallback", "dropping of ids that have no row", bool, False)
    config.lacks("opt_in_prob", "admission of ids by chance", int, -1)
    config.lacks("percent_reserved_slots", "reserved rows", float, 0)
    with config.section("eviction_config") as eviction:
        return {
            "buckets": config.take("total_num_buckets", Count),
            "max_probe": config.take("max_probe", Count, 128),
            "eviction": config.supported("eviction_policy_name", choices.Eviction, "none"),
            "ttl": eviction.take("single_ttl", Count, 1),
        }


def _refuse_special_tables(section: Section) -> None:
    section.lacks("stash_weights", "stashing of weights", bool, False)
    section.ignore(["total_num_buckets"])  # only used by unsupported kinds of table


def read_constraints(constraints: Section, tables: Tables) -> None:
    for name, table in tables.items():
        with constraints.section(name) as given:
            table["sharding"] = _only(given, "sharding_types", choices.Sharding)
            table["kernel"] = _only(given, "compute_kernels", choices.Kernel)
            table["min_partition"] = given.take("min_partition", Count)
            given.ignore(["pooling_factors", "num_poolings", "batch_sizes", "device_group"])
            given.lacks("key_value_params", "tuning of the key-value store")
            with given.section("cache_params") as cache:
                table["cache_load_factor"] = cache.take("load_factor", Share)
                cache.ignore(["prefetch_pipeline"])  # follows from the pipeline
                for key in ("algorithm", "reserved_memory", "precision"):
                    cache.lacks(key, "tuning of the UVM cache")


def _only(given: Section, key: str, kind: Any) -> Any:
    """Return the single name listed under `key`, if any. A list of several is unsupported."""
    names = given.supported(key, list[kind], [])
    if len(names) > 1:
        given.refuse(key, "a choice of several; name one, or leave the choice to the planner")
    return names[0] if names else None


def _run_options(section: Section, values: Values) -> None:
    values["world_size"] = section.take("world_size", Count, 2)
    values["batch_size"] = section.take("batch_size", Count, 16_384)
    values["accumulate"] = section.take("ga_num_steps", Count, 1)
    section.ignore(_HARNESS_KEYS)
    section.ignore(["sharding_type", "num_float_features"])  # TorchRec does not read them here


def _pipeline(section: Section, values: Values) -> None:
    pipeline = values["pipeline"] = {
        "name": section.supported("pipeline", choices.PipelineName, "base")
    }
    with section.section("kwargs") as arguments:
        arguments.ignore(["site_fqn", "sharding_type"])  # for pipelines that we do not have
        for place in (section, arguments):
            for key in groups.Pipeline.model_fields.keys() - {"name"}:
                if value := place.take(key, str if key == "emb_lookup_stream" else bool):
                    pipeline[key] = value


def _inputs(section: Section, values: Values) -> None:
    values["batch_size"] = section.take("batch_size", Count, values["batch_size"])
    values["pooling_factor"] = section.take("feature_pooling_avg", Count, 10)
    values["dense_features"] = section.take("num_float_features", Count, 10)
    values["bag_lengths"] = "ragged"
    values["variable_batch"] = section.take("use_variable_batch", bool, False)
    if exponent := section.take("power_law_alpha", Amount):
        values |= {"distribution": "zipf", "zipf_exponent": exponent}
    section.ignore(["num_batches", "device", "pin_memory", "use_offsets"])
    section.ignore(["long_kjt_indices", "long_kjt_offsets", "long_kjt_lengths"])
    section.lacks("num_dummy_tensor", "dummy tensors in batches", Whole, 0)
    section.lacks("overlap_ratio", "ids that overlap between batches", Amount, 0)
    section.ignore(["overlap_tables"])


def _model(section: Section, values: Values) -> None:
    name = section.take("model_name", str, "test_sparse_nn")
    if name not in _MODELS:
        section.refuse("model_name", f"{name!r} (choose from {', '.join(_MODELS)})")
    model = values["model"] = _MODELS.get(name, "sparsenn")
    with section.section("model_config") as config:
        values["dense_features"] = config.take(
            "num_float_features", Count, values["dense_features"]
        )
        config.lacks("enable_activation_stashing", "activation stashing", bool, False)
        config.lacks("run_postproc_inline", "inline preprocessing", bool, False)
        for key in ("over_arch_clazz", "over_arch_kwargs"):
            config.lacks(key, "another over arch")
        for key in ("embedding_groups", "max_feature_lengths"):
            config.lacks(key, "feature groups and processors")
        if name not in _MODELS:
            config.ignore(config.keys())
        elif model == "sparsenn":
            with config.section("submodule_kwargs") as layers:
                _sparsenn_layers(layers, values)
        elif model == "sparsenn_mixed":
            hidden = config.take("dense_arch_hidden_sizes", list[Count], [])
            values["dense_layers"] = [*hidden, 8]
        elif model == "dlrm":  # recbench adds the last layers, whose sizes are fixed
            values["dense_layers"] = config.take("dense_arch_layer_sizes", Sizes, (20, 0))[:-1]
            values["over_layers"] = config.take("over_arch_layer_sizes", Sizes, (5, 1))[:-1]
        elif model == "deepfm":
            values["dense_layers"] = [config.take("hidden_layer_size", Count, 20)]
            values["over_layers"] = [config.take("deep_fm_dimension", Count, 5)]


def _sparsenn_layers(layers: Section, values: Values) -> None:
    hidden = layers.take("dense_arch_hidden_sizes", list[Count], [])
    values["dense_layers"] = [*hidden, layers.take("dense_arch_out_size", Count, 8)]
    depth = min(1 + layers.take("over_arch_hidden_layers", Whole, 5), 10**4)
    values["over_layers"] = [layers.take("over_arch_out_size", Count, 16)] * depth
    values["regroup"] = not layers.take("skip_regroup", bool, False)
    layers.lacks("over_arch_hidden_repeat", "layers that share weights", Whole, 0)


def _planner(section: Section, values: Values) -> None:
    values["sharding"] = section.take("sharding_type", choices.Sharding, "table_wise")
    values["kernel"] = section.supported("compute_kernel", choices.Kernel, "fused")
    section.lacks("planner_type", "the linear-programming planner", str, "embedding")
    # The planner is told the data's real figures, and the run's devices.
    section.ignore(["pooling_factors", "num_poolings", "batch_sizes", "batch_size"])
    section.ignore(["world_size", "device_group"])
    share = section.take("storage_reservation_percentage", Amount, 0.15)
    size = section.take("storage_reservation_hbm_gb", Amount, 2.0) * 2**30
    reservations = {
        "fixed_absolute": {"reserved_bytes": size},
        "fixed_percentage": {"reserved_share": share},
        "heuristic": {},
    }
    kind = section.take("storage_reservation_type", str, "fixed_absolute").lower()
    if kind not in reservations:
        raise section.error("storage_reservation_type", f"choose from {', '.join(reservations)}")
    section.ignore(["storage_reservation_percentage"] if kind != "fixed_percentage" else [])
    section.ignore(["storage_reservation_hbm_gb"] if kind != "fixed_absolute" else [])
    values["planner"] = {**reservations[kind], **section.take("hardware", dict[str, Any], {})}
    with section.section("additional_constraints") as constraints:
        read_constraints(constraints, values["tables"])


def _training(section: Section, values: Values) -> None:
    with section.section("fused_params") as fused:
        betas = [fused.take("beta1", Amount), fused.take("beta2", Amount)]
        values["optimizer"] = {
            "name": fused.supported("optimizer", choices.SparseOptimizerName, "sgd"),
            "lr": fused.take("learning_rate", Amount, 0.01),
            **{key: fused.take(key, Amount) for key in ("eps", "weight_decay", "momentum")},
            "betas": (betas[0] or 0.9, betas[1] or 0.999) if any(betas) else None,
        }
    values["dense_optimizer"] = {
        "name": section.supported("dense_optimizer", choices.DenseOptimizerName, "sgd"),
        "lr": section.take("dense_lr", Amount, 0.1),
        "momentum": section.take("dense_momentum", Amount),
        "weight_decay": section.take("dense_weight_decay", Amount),
        **section.take("dense_optimizer_kwargs", dict[str, Any], {}),
    }
    section.lacks("embedding_device", "tables on another device than the dense layers")
    section.lacks("init_data_parallel", "dense layers without DistributedDataParallel", bool, True)
    section.lacks("skip_dense_optimizer", "training without a dense optimizer", bool, False)
    section.ignore(["deepcopy_model"])


def _metrics(section: Section, values: Values) -> None:
    if section.take("enable_metrics", bool, False):
        values["metrics"] = section.supported("metrics", list[choices.RecMetric], ["ne"])
        values["metrics_interval"] = section.take("compute_interval", Count, 10)
        values["metrics_window"] = section.take("window_size", Count, 10_000_000)
        section.lacks("num_tasks", "several tasks", Count, 1)
        section.lacks("rec_compute_mode", "metrics fused over tasks", str, "unfused")
    else:
        section.ignore(["metrics", "compute_interval", "window_size", "num_tasks"])
        section.ignore(["rec_compute_mode"])


SECTIONS: dict[str, Callable[[Section, Values], None]] = {
    "RunOptions": _run_options,
    "PipelineConfig": _pipeline,
    "ModelInputConfig": _inputs,
    "ModelSelectionConfig": _model,
    "EmbeddingTablesConfig": read_tables,
    "PlannerConfig": _planner,
    "ShardingConfig": _training,
    "RecMetricConfig": _metrics,
}


def translate(sections: Mapping[str, Any], source: str) -> Translation:
    """Convert a file's TorchRec sections into settings. `source` names the file in errors."""
    translation = Translation(source)
    if not sections:
        return translation
    for name, read in SECTIONS.items():
        with Section(translation, name, sections.get(name)) as section:
            read(section, translation.values)
    return translation
