"""Programs that compile in the background."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jopprl.compiler import jit, lowering, programs
from jopprl.utils import devices


def scale_array(x, *, factor):
    return factor * x


def test_program_is_reused_for_the_same_types_static_arguments_and_fingerprint():
    def compile_scaling(length=3, factor=2, fingerprint=""):
        return programs.start_compiling(scale_array, np.ones(length), factor=factor, fingerprint=fingerprint)

    program = compile_scaling()
    assert compile_scaling() is program
    assert program not in (compile_scaling(length=4), compile_scaling(factor=3), compile_scaling(fingerprint="x"))
    assert program(np.arange(3.0)).tolist() == [0, 2, 4]


def test_another_thread_calls_a_program_in_the_precision_of_its_trace():
    with jax.enable_x64(True):
        program = programs.start_compiling(scale_array, np.ones(1), factor=1)
    with ThreadPoolExecutor(1) as pool:
        assert np.asarray(pool.submit(program, np.array([0.1])).result())[0] == 0.1


def test_compiler_error_reaches_the_caller_and_is_not_cached():
    jitted = jax.jit(jnp.negative, compiler_options={"no_such_option": 1})
    program = programs.start_compiling_jitted(jitted, np.ones(1))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        program(np.ones(1))
    assert programs.start_compiling_jitted(jitted, np.ones(1)) is not program


def test_program_is_freed_with_its_function():
    program = programs.start_compiling_jitted(jax.jit(lambda x: x + 1), np.ones(1))
    program(np.ones(1))
    reference = weakref.ref(program)
    del program
    gc.collect()
    assert reference() is None


def test_cuda_programs_put_their_loops_in_a_command_buffer_unless_the_user_sets_that_flag(monkeypatch):
    monkeypatch.setattr(devices, "has_backend", lambda platform: platform == "cuda")
    monkeypatch.setenv("XLA_FLAGS", "")
    assert "WHILE" in jit.get_compiler_options(lowering.ACCELERATOR)["xla_gpu_enable_command_buffer"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert not jit.get_compiler_options(lowering.ACCELERATOR)


def test_program_is_not_reused_under_other_settings_or_for_a_weak_type():
    program = programs.start_compiling(scale_array, np.ones(()), factor=2)
    assert programs.start_compiling(scale_array, 1.0, factor=2).output_types.weak_type
    with jax.enable_x64(True):
        assert programs.start_compiling(scale_array, np.ones(()), factor=2).output_types.dtype == np.float64
    assert program.output_types.dtype == np.float32


@pytest.mark.parametrize("was_enabled", [True, False])
def test_garbage_collection_is_restored_after_a_failed_trace(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(TypeError):
            programs.start_compiling(scale_array, np.ones(1), factor=None)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
