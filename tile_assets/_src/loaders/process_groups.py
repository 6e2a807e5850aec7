"""The process group of a framework that is running. None is ever imported or started here."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

_READ_TIMEOUT_MS = 60_000


class Group(NamedTuple):
    rank: int
    size: int
    name: str
    """What says so, for the log."""
    put_if_absent: Callable[[str, str], str] | None = None
    """Offers a value for a key, and returns the first that any rank offered. It waits for none."""


def process_group() -> Group | None:
    return _torch_group() or _jax_group() or _xla_group()


def _torch_group() -> Group | None:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None

    def put_if_absent(key: str, value: str) -> str:
        return str(distributed.group.WORLD.get_group_store().compare_set(key, "", value).decode())

    rank, size = distributed.get_rank(), distributed.get_world_size()
    return Group(rank, size, "torch.distributed", put_if_absent)


def _jax_group() -> Group | None:
    # The public `jax.process_index` would start the back ends, and wait for the other hosts.
    state: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state and state.client:
        store = partial(_put_if_absent_in_jax, state.client)
        return Group(state.process_id, state.num_processes, "jax.distributed", store)
    # The hosts of a TPU pod also find each other without `jax.distributed`.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized() and bridge.process_count() > 1:
        return Group(bridge.process_index(), bridge.process_count(), "JAX")
    return None


def _put_if_absent_in_jax(client: Any, key: str, value: str) -> str:
    with suppress(RuntimeError):  # The key exists.
        client.key_value_set(key, value)
    return str(client.blocking_key_value_get(key, _READ_TIMEOUT_MS))


def _xla_group() -> Group | None:
    runtime = sys.modules.get("torch_xla.runtime")
    core = runtime and sys.modules["torch_xla"]._XLAC
    if not (runtime and core and core._xla_runtime_is_initialized()):
        return None
    if runtime.is_spmd():  # One process feeds all of its host's devices.
        group = Group(runtime.process_index(), runtime.process_count(), "torch_xla")
    elif core._xla_get_replication_devices_count():
        group = Group(runtime.global_ordinal(), runtime.world_size(), "torch_xla")
    else:  # `world_size` would answer 1, and remember that for good.
        return None
    return group if group.size > 1 else None
