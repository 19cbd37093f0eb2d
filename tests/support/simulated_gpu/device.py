"""Builds backend.cpp, installs it in this process, and supplies the functions of `torch.cuda`."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from filelock import FileLock

from support.simulated_gpu import attention, cards, rnn

_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_BYTE_COUNTS = ("total_bytes", "allowed_bytes", "other_bytes", "used_bytes", "reserved_bytes", "peak_bytes")
_KEPT_OPERATORS = ("_to_copy", "_pin_memory", "is_pinned", "set_", "is_set_to", "_unsafe_view")
"""Torch's own kernels for these touch no device."""


class State(ctypes.Structure):
    """Holds the memory of this process's cards, which share one count. `other_bytes` are held by other processes."""

    _fields_ = [*((name, ctypes.c_int64) for name in ("device_count", *_BYTE_COUNTS)), ("on_event", _Listener)]


class Event(NamedTuple):
    kind: str
    """Either `wait` or `copy`."""
    detail: str
    caller: str


state = None
_libraries = []


def install():
    """Make the cards that the environment describes appear to torch."""
    global state
    backend = ctypes.CDLL(str(_build()))
    state = State.in_dll(backend, "state")
    state.device_count = len(cards.on_bus())
    backend.install()
    generator = torch.Generator()
    torch.ops.simulated_gpu.use_generator(generator)
    with warnings.catch_warnings(action="ignore"):  # Torch warns that kernels are being replaced.
        for name in torch._C._dispatch_get_all_op_names():
            if _needs_cpu_kernel(name):
                backend.replace_kernel(name.partition("::")[0].encode(), name.encode())
        _register_python_kernels()
    _replace_torch_cuda(generator)


@contextmanager
def recording():
    """Yield a list that receives the block's waits and copies."""
    events = []

    def on_event(kind, detail):
        frames = [frame for frame in traceback.extract_stack()[:-1] if "/torch/" not in frame.filename]
        caller = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
        events.append(Event(kind.decode(), detail.decode(), caller))

    listener = _Listener(on_event)
    state.on_event = listener
    try:
        yield events
    finally:
        state.on_event = _Listener()


def set_room(size):
    """Make the card just large enough for `size` more bytes, with no other process on it."""
    _start()
    torch.cuda.empty_cache()
    state.total_bytes = state.allowed_bytes = state.used_bytes + size
    state.other_bytes = 0


def set_neighbour(size):
    """Have another process hold that many bytes, or as many as this one has not reserved."""
    state.other_bytes = min(size, state.total_bytes - state.reserved_bytes)


def _build():
    """Compile the back end, once for each version of it and of torch, and return the library's path."""
    source = Path(__file__).with_name("backend.cpp")
    root = Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{root} {torch.__version__}".encode()).hexdigest()[:16]
    library = Path(tempfile.gettempdir()) / f"simulated-gpu-{os.getuid()}-{digest}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".partial")
            compiler = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", source, "-o", unfinished]
            subprocess.run([*compiler, f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"], check=True)
            unfinished.rename(library)
    return library


def _needs_cpu_kernel(full_name):
    name_space, _, rest = full_name.partition("::")
    name, _, overload = rest.partition(".")
    if name_space not in ("aten", "c10d") or name in _KEPT_OPERATORS:
        return False

    def has_kernel(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key)

    schema = torch._C._get_schema(f"{name_space}::{name}", overload)
    is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    if is_view or has_kernel("CompositeImplicitAutograd"):
        return False
    is_random_factory = name.startswith(("rand", "bernoulli", "normal")) and not has_kernel("CUDA")
    return not is_random_factory  # Such a one makes an empty tensor, and calls another operator to fill it.


def _register_python_kernels():
    def unrecorded(kernel):
        @wraps(kernel)
        def run(*args, **kwargs):
            address = ctypes.cast(state.on_event, ctypes.c_void_p).value
            state.on_event = _Listener()
            try:
                with torch.autocast("cuda", enabled=False), torch._C.DisableTorchFunction(), _hidden_draws():
                    return kernel(*args, **kwargs)
            finally:
                state.on_event = _Listener(address or 0)

        return run

    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for key in ("AutogradCUDA", "CUDA"):
        library.impl("scaled_dot_product_attention", attention.scaled_dot_product_attention, key)
        library.impl("_thnn_fused_gru_cell", rnn.gru_cell, key)
        library.impl("_thnn_fused_lstm_cell", rnn.lstm_cell, key)
    library.impl("_scaled_dot_product_efficient_attention", unrecorded(attention.forward), "CUDA")
    library.impl("_scaled_dot_product_efficient_attention_backward", unrecorded(attention.backward), "CUDA")
    library.impl("record_stream", lambda tensor, stream: None, "CUDA")


def _hidden_draws():
    """Hide a block's random operators from whatever intercepts them, as a real kernel's draws are hidden."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C._parse_dispatch_key("Fake")))


def _start():
    """Read the card's size at first use, since a forked process may since have been given another card."""
    if not state.total_bytes:
        if not any(card.has_working_driver for card in cards.visible()):
            raise RuntimeError("The NVIDIA driver on your system is too old, or no card is visible.")
        state.total_bytes = state.allowed_bytes = min(card.total_bytes for card in cards.visible())


def _properties(device=None):
    _start()
    index = torch.cuda._get_device_index(device, optional=True)
    card = cards.visible()[index]
    major, minor = card.capability
    total = state.total_bytes if len(cards.visible()) == 1 else card.total_bytes
    return SimpleNamespace(name=card.name, uuid=card.uuid[4:], major=major, minor=minor, total_memory=total)


def _memory_info(device=None):
    _start()
    return max(0, state.total_bytes - state.other_bytes - state.reserved_bytes), state.total_bytes


def _memory_fraction(device=None):
    _start()
    return state.allowed_bytes / state.total_bytes


def _set_memory_fraction(fraction, device=None):
    _start()
    state.allowed_bytes = round(fraction * state.total_bytes)


def _is_available():
    asks_only_nvml = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
    return any(asks_only_nvml or card.has_working_driver for card in cards.visible())


def _copy_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _replace_torch_cuda(generator):
    def seed(number):
        generator.manual_seed(number)

    def do_nothing(*arguments):
        pass

    def current_device():
        return torch._C._accelerator_getDeviceIndex()

    def set_device(device):
        torch._C._accelerator_setDeviceIndex(torch.cuda._get_device_index(device))

    vars(torch.cuda).update(
        _lazy_init=_start,
        is_available=_is_available,
        is_initialized=lambda: bool(state.total_bytes),
        device_count=lambda: len(cards.visible()),
        current_device=current_device,
        set_device=set_device,
        _exchange_device=lambda index: current_device(),
        _maybe_exchange_device=lambda index: current_device(),
        get_device_properties=_properties,
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_90", "compute_90"],
        is_bf16_supported=lambda including_emulation=True: including_emulation or _properties().major >= 8,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: torch.accelerator.current_stream().synchronize(),
        mem_get_info=_memory_info,
        memory_allocated=lambda device=None: state.used_bytes,
        memory_reserved=lambda device=None: state.reserved_bytes,
        max_memory_allocated=lambda device=None: state.peak_bytes,
        reset_peak_memory_stats=lambda device=None: setattr(state, "peak_bytes", state.used_bytes),
        empty_cache=lambda: setattr(state, "reserved_bytes", state.used_bytes),
        get_per_process_memory_fraction=_memory_fraction,
        set_per_process_memory_fraction=_set_memory_fraction,
        default_generators=(generator,) * state.device_count,
        manual_seed=seed,
        manual_seed_all=seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda saved, device=None: generator.set_state(saved),
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state_all=lambda saved: generator.set_state(saved[0]),
    )
    torch.backends.cudnn.enabled = False
    torch._C._cuda_clearCublasWorkspaces = do_nothing
    torch.optim.Optimizer._accelerator_graph_capture_health_check = do_nothing
    torch.UntypedStorage.clone = _copy_storage
