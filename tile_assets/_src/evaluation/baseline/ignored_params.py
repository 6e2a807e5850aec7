"""The parameters that LightGBM would accept from the baseline, and then ignore."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from tile_assets._src.errors import TileAssetsError

_NEVER_USED = {
    "it is for reading data from text files, and the baseline's rows are in memory": """
        header label_column weight_column group_column ignore_column two_round save_binary
        precise_float_parser parser_config_file pre_partition
    """,
    "it is for LightGBM's own command": """
        config task data valid input_model output_model output_result snapshot_freq convert_model
        convert_model_language refit_decay_rate saved_feature_importance_type
    """,
    "it is for predicting, and params are for training": """
        start_iteration_predict num_iteration_predict predict_raw_score predict_leaf_index
        predict_contrib predict_disable_shape_check pred_early_stop pred_early_stop_freq
        pred_early_stop_margin
    """,
    "the baseline measures rankings and stops early by its own score": """
        metric metric_freq is_provide_training_metric eval_at multi_error_top_k auc_mu_weights
        first_metric_only early_stopping_min_delta
    """,
    "it is for training on several machines": """
        num_machines machines machine_list_filename local_listen_port time_out tree_learner top_k
    """,
    "the baseline has no linear trees": "linear_lambda",
    "the baseline's rows have no positions": "lambdarank_position_bias_regularization",
}

Params = Mapping[str, Any]


def _is_on(name: str) -> Callable[[Params], bool]:
    return lambda params: str(params.get(name, "")).lower() not in ("", "0", "false", "-", "[]")


def _is(name: str, *values: str) -> Callable[[Params], bool]:
    return lambda params: str(params.get(name)).lower() in values


def _is_file(name: str) -> Callable[[Params], bool]:
    return lambda params: os.path.isfile(str(params.get(name)))


def _has_bagging(params: Params) -> bool:
    fractions = ("bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction")
    return _is_on("bagging_freq")(params) and any(params.get(n, 1) != 1 for n in fractions)


def _has_goss(params: Params) -> bool:
    return _is("boosting", "goss")(params) or _is("data_sample_strategy", "goss")(params)


_L2 = ("regression", "regression_l2", "l2", "mean_squared_error", "mse", "l2_root", "rmse")
_L1 = ("regression_l1", "l1", "mean_absolute_error", "mae", "mape")
_XENDCG = ("rank_xendcg", "xendcg", "xe_ndcg", "xe_ndcg_mart", "xendcg_mart")
_NEEDS: list[tuple[str, str, Callable[[Params], bool]]] = [
    (
        "bagging_fraction bagging_freq bagging_by_query",
        "both a bagging_freq and a bagging_fraction below 1",
        _has_bagging,
    ),
    ("bagging_seed", "bagging or GOSS", lambda params: _has_bagging(params) or _has_goss(params)),
    ("top_rate other_rate", "data_sample_strategy=goss", _has_goss),
    (
        "drop_rate max_drop skip_drop xgboost_dart_mode uniform_drop drop_seed",
        "boosting=dart",
        _is("boosting", "dart"),
    ),
    *(
        (name, "a file at that path", _is_file(name))
        for name in ("forcedbins_filename", "forcedsplits_filename")
    ),
    ("extra_seed", "extra_trees", _is_on("extra_trees")),
    (
        "monotone_constraints_method monotone_penalty",
        "monotone_constraints",
        _is_on("monotone_constraints"),
    ),
    (
        "min_data_per_group max_cat_threshold cat_l2 cat_smooth max_cat_to_onehot",
        "categorical_feature",
        lambda params: "categorical_feature" in params,
    ),
    (
        "num_grad_quant_bins quant_train_renew_leaf stochastic_rounding",
        "use_quantized_grad",
        _is_on("use_quantized_grad"),
    ),
    (
        "gpu_platform_id gpu_device_id gpu_device_id_list gpu_use_dp num_gpu",
        "device_type=gpu or cuda",
        _is("device_type", "gpu", "cuda"),
    ),
    (
        "is_unbalance scale_pos_weight pos_bagging_fraction neg_bagging_fraction",
        "objective=binary",
        _is("objective", "binary"),
    ),
    (
        "lambdarank_truncation_level lambdarank_norm label_gain",
        "objective=lambdarank",
        _is("objective", "lambdarank"),
    ),
    ("sigmoid", "objective=lambdarank or binary", _is("objective", "lambdarank", "binary")),
    ("objective_seed", "objective=rank_xendcg", _is("objective", *_XENDCG)),
    ("reg_sqrt", "a regression objective", _is("objective", *_L2, *_L1, "fair", "quantile")),
    ("alpha", "objective=huber or quantile", _is("objective", "huber", "quantile")),
    ("fair_c", "objective=fair", _is("objective", "fair")),
    ("poisson_max_delta_step", "objective=poisson", _is("objective", "poisson")),
    ("tweedie_variance_power", "objective=tweedie", _is("objective", "tweedie")),
    (
        "boost_from_average",
        "a regression objective",
        lambda params: not _is("objective", "lambdarank", *_XENDCG)(params),
    ),
]
"""Parameters, what they need in order to have an effect, and the test for that."""


def refuse_ignored(given: Params, in_force: Params) -> None:
    """Raise if a given parameter has no effect among those in force. Names are the main ones."""
    for reason, names in _NEVER_USED.items():
        for name in given.keys() & names.split():
            raise TileAssetsError(f"LightGBM would ignore {name}, because {reason}. Leave it out.")
    for names, need, is_met in _NEEDS:
        for name in () if is_met(in_force) else given.keys() & names.split():
            raise TileAssetsError(
                f"LightGBM would ignore {name} without {need}. Add that, or leave {name} out."
            )
