"""The tables of TorchRec's YAML layout, and their constraints."""

from typing import Annotated, Any

from pydantic import Field

from pytest_recbench.settings import choices
from pytest_recbench.settings.sections import Section
from pytest_recbench.settings.values import Count, Share, Whole
from pytest_recbench.settings.vocabulary import MAX_TABLES

_TableCount = Annotated[Whole, Field(le=MAX_TABLES)]
Tables = dict[str, dict[str, Any]]
_UNREAD_ZCH_KEYS = (
    *("output_segments", "start_bucket", "end_bucket", "tb_logging_frequency"),
    *("eviction_policy", "eviction_interval"),
)
"""TorchRec's benchmark accepts these, and does not pass them on."""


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
        # Its batches have no more ids than rows.
        zch = {"name": config.take("mc_type", choices.ZchName, "hashed"), "ids_per_row": 1}
        if zch["name"] == "hashed":
            return zch | _hashed_options(config)
        config.ignore(
            sorted(set(config.keys()) - {"mc_type", "input_hash_size", *_UNREAD_ZCH_KEYS})
        )
        return zch | {"eviction": "distance_lfu", "interval": 1000}  # TorchRec fixes both.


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
    section.ignore(["total_num_buckets"])  # of the kinds of table refused here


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
    names = given.supported(key, list[kind], [])
    if len(names) > 1:
        given.refuse(key, "a choice of several; name one, or leave the choice to the planner")
    return names[0] if names else None
