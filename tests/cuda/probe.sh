#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# The probe gets few runs on hardware, so make sure beforehand that it works.

# shellcheck source=tests/fs/mount.sh
. "$(dirname "$0")/../fs/mount.sh"

emulator=$BUILDDIR/cuda/emu/.libs/libcuda.so.1

test_answers_every_question_as_a_costs_file() {
	local answer name

	"$BUILDDIR/tests/cuda/probe" "$emulator" >costs
	for answer in "memory outlives its exporter: yes" "exporting an import again: CUDA_" \
		"mapping half of a handle: CUDA_" "mapping from a non-zero offset: CUDA_" \
		"untouched private memory: register" "untouched memfd: register" \
		"cuBLAS on a read-only mapping" "TMA on a read-only mapping" \
		"NVML, imported and mapped" "cuCtxSynchronize                  900!  900!  900!"; do
		assert_contains "$answer" "$(<costs)"
	done
	for name in init context create map set_access unmap release export import copy_submit; do
		assert_status 0 grep -Ex "${name}_us [0-9.]+" costs
	done
	mount_start "size=8M,emu_costs=$PWD/costs"
	mount_stop
}

test_tries_every_library() {
	[[ -z ${GPUMEM_TEST_SANITIZER-} ]] || skip "the interpreter cannot load a sanitized library"
	assert_status 0 "$SRCDIR/tests/run-test" "$SRCDIR/tests/cuda/probe_libraries.py"
	[[ $OUTPUT != *"# SKIP"* ]] || skip "${OUTPUT#*# SKIP }"
	assert_contains "cuDNN, convolution: the GPU ran 0 operations" "$OUTPUT"
	assert_contains "go around the public entry points: not tried" "$OUTPUT"
}

# With no GPU the workloads make no calls, so find and call functions as the CUDA runtime does.
test_counts_public_calls() {
	[[ -z ${GPUMEM_TEST_SANITIZER-} ]] || skip "the interpreter cannot load a sanitized library"
	command -v "$PYTHON" >/dev/null || skip "no $PYTHON"
	LD_PRELOAD=$BUILDDIR/tests/cuda/.libs/libprobe-counter.so "$PYTHON" - "$emulator" >calls <<-END
		import sys
		from ctypes import *
		def find(lookup, name):
		    found = c_void_p()
		    assert not lookup(name, byref(found), 12000, c_uint64(0), None)
		    return cast(found, CFUNCTYPE(c_int))
		driver = CDLL(sys.argv[1])
		lookup = find(driver.cuGetProcAddress_v2, b"cuGetProcAddress")
		for function in driver.cuMemsetD8_v2, find(lookup, b"cuMemcpyHtoD"), find(lookup, b"cuInit"):
		    function(0, 0, 0)
		print(c_long.in_dll(CDLL(None), "probe_calls").value)
	END
	assert_eq 2 "$(<calls)"
}

test_skips_without_a_driver() {
	assert_status 4 "$BUILDDIR/tests/cuda/probe" "$SCRATCH/libcuda.so.1"
	assert_contains "no GPU" "$OUTPUT"
}

tap_main "$@"
