"""Compilation of LLVM IR for this CPU, with a disk cache of the machine code."""

import ctypes
import hashlib
import math
import threading
from contextlib import suppress
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding

from rawa_accel._utils.files import get_cache_directory, is_protected
from rawa_accel._utils.threads import finish_before_fork

_LLVM_LOCK = threading.RLock()
finish_before_fork(_LLVM_LOCK)

binding.initialize_native_target()
binding.initialize_native_asmprinter()
try:
    _FEATURES = binding.get_host_cpu_features().flatten()
except RuntimeError:  # On some systems LLVM knows the CPU by its name alone.
    _FEATURES = ""
VECTOR_BITS = 512 if "+avx512f" in _FEATURES else 256


def _find_integer_instruction() -> str | None:
    """Return the instruction that multiplies pairs of int16, where it outruns float32."""
    features = _FEATURES.split(",")
    if ("+avx512vnni" if VECTOR_BITS == 512 else "+avxvnni") in features:
        return "vpdpwssd"
    return "vpmaddwd" if VECTOR_BITS == 256 and "+avx2" in features else None


INTEGER_PRODUCTS = _find_integer_instruction()
HAS_AMX = VECTOR_BITS == 512 and "+amx-int8" in _FEATURES and "+amx-bf16" in _FEATURES
_CACHE_LINE = 64


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate an array on a cache line, since unaligned vectors load at half the rate."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


class CompileError(RuntimeError):
    """This host cannot make, or may not run, new machine code."""


class CompiledLoop:
    """The function "run" of an LLVM module. A call releases the GIL, and checks no argument."""

    def __init__(self, source: str, names: list[str]) -> None:
        try:
            with _LLVM_LOCK:
                self._engine = _load(source)  # It owns the code's memory.
                address = self._engine.get_function_address("run")
        except OSError as error:
            raise CompileError("this process may not make memory executable") from error
        except RuntimeError as error:
            raise CompileError(f"LLVM failed: {str(error).strip()[:300]}") from error
        self._names = names
        self._packed = ctypes.c_int64 * len(names)
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)

    def __call__(self, **arguments: Any) -> None:
        values = (arguments[name] for name in self._names)
        words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in values]
        self._run(self._packed(*words))


def _load(source: str) -> Any:
    # LLVM itself ignores a refusal of executable memory, and the first call would then crash.
    binding.check_jit_execution()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(
        cpu=binding.get_host_cpu_name(), features=_FEATURES, opt=2, jit=True
    )
    code = binding.ObjectFileRef.from_data(_load_machine_code(source, machine))
    empty = binding.parse_assembly("", binding.create_context())
    engine = binding.create_mcjit_compiler(empty, machine)
    engine.add_object_file(code)
    engine.finalize_object()
    return engine


def _load_machine_code(source: str, machine: Any) -> bytes:
    """Return the machine code, from disk if possible: compiling takes longer than a small fit.

    A file holds a digest of its key and its code, and then the code. So one that is damaged, half
    written or copied from another loop is compiled again.
    """
    folder = get_cache_directory("loops")
    if folder is None:
        return _emit_machine_code(source, machine)
    build = source, machine.triple, binding.get_host_cpu_name(), _FEATURES, llvmlite.__version__
    key = hashlib.sha256(repr(build).encode()).digest()
    file = folder / key.hex()
    with suppress(OSError):
        saved = file.read_bytes() if is_protected(file) else b""
        if hashlib.sha256(key + saved[32:]).digest() == saved[:32]:
            return saved[32:]
    code = _emit_machine_code(source, machine)
    with suppress(OSError):
        file.unlink(missing_ok=True)
        file.touch(0o600)
        file.write_bytes(hashlib.sha256(key + code).digest() + code)
    return code


def _emit_machine_code(source: str, machine: Any) -> bytes:
    module = binding.parse_assembly(source, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
