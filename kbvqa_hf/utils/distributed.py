"""Communication between the processes that `accelerate launch` starts. Without it, there is one process."""

import json
import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from accelerate import PartialState

PROCESS_GROUP_TIMEOUT = timedelta(hours=12)
"""One process may still be downloading when the others are ready."""


def _get_distributed_state() -> PartialState | None:
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
        return None
    import torch
    from accelerate import PartialState

    # Without cpu=True, accelerate creates no process group for CPU processes.
    use_cpu = not torch.accelerator.is_available() or torch.backends.mps.is_available()
    return PartialState(cpu=use_cpu, timeout=PROCESS_GROUP_TIMEOUT)


def get_rank_and_world_size() -> tuple[int, int]:
    """Return the index of this process and the number of processes."""
    state = _get_distributed_state()
    return (state.process_index, state.num_processes) if state else (0, 1)


def get_process_device() -> torch.device | None:
    """Return the accelerator that was assigned to this process, or None if the default device applies."""
    state = _get_distributed_state()
    return state.device if state and state.device.type != "cpu" else None


def all_gather_json(value: Any) -> list[Any]:
    """Return the `value` of every process, by rank. It is sent as JSON, because `gather_object` would unpickle it."""
    if not (state := _get_distributed_state()):
        return [value]
    import torch
    from accelerate.utils import gather, pad_across_processes

    data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(state.device)
    gathered = gather(pad_across_processes(data, pad_index=ord(" "))).view(state.num_processes, -1)
    return [json.loads(row.tobytes()) for row in gathered.cpu().numpy()]
