#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# The probe gets few runs on hardware, so make sure beforehand that it works.

# shellcheck source=tests/tap.sh
. "$(dirname "$0")/../tap.sh"

test_answers_every_question() {
	local library=$BUILDDIR/cuda/emu/.libs/libcuda.so.1

	[[ ${GPUMEM_TEST_DRIVER-} != cuda ]] || library=libcuda.so.1
	assert_status 0 "$BUILDDIR/tests/cuda/probe" "$library"
	assert_contains "mapping from a non-zero offset: CUDA_" "$OUTPUT"
	assert_contains "import: " "$OUTPUT"
	assert_contains "untouched shared memory: register" "$OUTPUT"
	assert_contains "NVML, imported and mapped" "$OUTPUT"
	assert_contains "memory outlives its exporter: yes" "$OUTPUT"
}

test_skips_without_a_driver() {
	assert_status 4 "$BUILDDIR/tests/cuda/probe" "$SCRATCH/libcuda.so.1"
	assert_contains "no GPU" "$OUTPUT"
}

tap_main "$@"
